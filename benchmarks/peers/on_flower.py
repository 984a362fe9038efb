"""A workload on Flower's Ray simulation with PyTorch, one CPU a client."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from workloads import LEARNING_RATE, TIMED_ROUNDS, WORKLOADS, report

workload = WORKLOADS[sys.argv[1]]
client_app, server_app = ClientApp(), ServerApp()


@client_app.train()
def train(message, context):
    torch.set_num_threads(1)
    x, y = (torch.from_numpy(np.load(folder / f"{context.node_config['partition-id']}{c}.npy")) for c in "xy")
    net = workload.torch_net(torch.nn)
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer, total = torch.optim.SGD(net.parameters(), LEARNING_RATE), 0.0
    for _ in range(workload.epochs):
        for rows in torch.randperm(len(y)).split(workload.batch_size):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(x[rows]), y[rows])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
    metrics = MetricRecord({"loss": total / len(y) / workload.epochs, "num-examples": len(y)})
    return Message(
        RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message
    )


@server_app.main()
def serve(grid, context):
    marks, count = [], len(workload.sizes)
    result = FedAvg(fraction_evaluate=0.0, min_train_nodes=count, min_available_nodes=count).start(
        grid,
        ArrayRecord(workload.torch_net(torch.nn).state_dict()),
        1 + TIMED_ROUNDS,
        evaluate_fn=lambda round, arrays: marks.append(time.perf_counter()),
    )
    report(marks, result.train_metrics_clientapp[1 + TIMED_ROUNDS]["loss"])


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for index, client in enumerate(workload.torch_clients()):
        for column, array in zip("xy", client, strict=True):
            np.save(folder / f"{index}{column}.npy", array)
    ray = {"include_dashboard": False, "num_cpus": os.cpu_count(), "_node_ip_address": "127.0.0.1"}
    resources = {"num_cpus": 1, "num_gpus": 0}
    run_simulation(
        server_app,
        client_app,
        len(workload.sizes),
        backend_config={"init_args": ray, "client_resources": resources},
    )
