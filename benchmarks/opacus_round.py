"""A round of FedAvg under DP-SGD, against the same clients trained one after another by Opacus.

python benchmarks/opacus_round.py [WORKLOAD ...] [--rounds N]
"""

import argparse
import copy
import statistics
import time
import warnings

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import LEARNING_RATE, WORKLOADS

import fedloom as fl

NORM, NOISE = 1.0, 1.0


def on_fedloom(workload, model, rows):
    algorithm, privacy = fl.algorithms.fedavg(fl.optim.SGD(LEARNING_RATE)), fl.privacy.DPSGD(NORM, NOISE)
    clients = fl.from_clients(dict(enumerate(rows)))
    sim = fl.Simulation(model, clients, algorithm, batch_size=workload.batch_size, privacy=privacy)
    state = sim.init()
    while True:
        state, metrics = sim.step(state)
        yield metrics["loss"]


def on_opacus(workload, mode):
    """Batches are drawn straight from tensors, which spares it a DataLoader's time."""
    clients = [tuple(map(torch.from_numpy, rows)) for rows in workload.torch_clients()]
    net, loss = workload.torch_net(nn), nn.CrossEntropyLoss()
    loader = DataLoader(TensorDataset(*clients[0]), workload.batch_size)
    private, optimizer, *rest = PrivacyEngine().make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), LEARNING_RATE),
        criterion=loss,
        data_loader=loader,
        noise_multiplier=NOISE,
        max_grad_norm=NORM,
        grad_sample_mode=mode,
    )
    loss, server = rest[0] if mode == "ghost" else loss, copy.deepcopy(net.state_dict())
    while True:
        total, losses = {name: torch.zeros_like(weight) for name, weight in server.items()}, []
        for x, y in clients:
            net.load_state_dict(server)
            for _ in range(len(loader)):
                drawn = torch.rand(len(y)) < workload.batch_size / len(y)
                optimizer.zero_grad()
                (value := loss(private(x[drawn]), y[drawn])).backward()
                optimizer.step()
                losses.append(value.item())
            for name, weight in net.state_dict().items():
                total[name] += weight
        server = {name: weight / len(clients) for name, weight in total.items()}
        yield statistics.fmean(losses)


def main():
    import keras  # After fedloom, which chooses its back end.

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn"])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    warnings.simplefilter("ignore")

    for name in given.workloads:
        workload, logits = WORKLOADS[name], keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        module = fl.Model(workload.torch_net(nn), nn.CrossEntropyLoss())
        contenders = {
            "fedloom, PyTorch": on_fedloom(workload, module, workload.torch_clients()),
            "fedloom, Keras": on_fedloom(
                workload, fl.Model(workload.keras_net(keras), logits), workload.clients()
            ),
            "Opacus, hooks": on_opacus(workload, "hooks"),
            "Opacus, ghost": on_opacus(workload, "ghost"),
        }
        times, losses = {key: [] for key in contenders}, {}
        # In turns, so that a slow spell of the machine hits them all.
        for _ in range(1 + given.rounds):
            for key, rounds in contenders.items():
                start = time.perf_counter()
                losses[key] = next(rounds)
                times[key].append(time.perf_counter() - start)
        medians = {key: statistics.median(own[1:]) for key, own in times.items()}
        best = min(median for key, median in medians.items() if key.startswith("Opacus"))
        for key, median in medians.items():
            print(
                f"{name:<6}{key:<18}{1000 * median:>8,.0f} ms{best / median:>7.2f}x   loss {losses[key]:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
