"""A workload on pfl with PyTorch. Its extra passes for evaluation are off."""

import itertools
import sys
import time

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from workloads import LEARNING_RATE, TIMED_ROUNDS, WORKLOADS, report

workload = WORKLOADS[sys.argv[1]]
clients = [tuple(map(torch.from_numpy, client)) for client in workload.torch_clients()]
marks, step_losses, round_losses = [], [], []


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = workload.torch_net(torch.nn)

    def loss(self, x, y):
        loss = torch.nn.functional.cross_entropy(self.layers(x), y.long())
        step_losses.append(loss.detach())
        return loss

    @torch.no_grad()
    def metrics(self, x, y):
        return {"loss": Weighted(self.loss(x, y).item(), 1)}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        round_losses.append(torch.stack(step_losses).mean().item())
        step_losses.clear()
        marks.append(time.perf_counter())
        return False, Metrics()


def shuffled(index):
    x, y = clients[index]
    order = torch.randperm(len(y))
    return Dataset([x[order], y[order]])


net, turns = Net(), itertools.cycle(range(len(clients)))
federation = FederatedDataset(shuffled, lambda: next(turns))
marks.append(time.perf_counter())
FederatedAveraging().run(
    NNAlgorithmParams(1 + TIMED_ROUNDS, 10**6, len(clients), None),
    SimulatedBackend(federation, None, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1.0)),
    NNTrainHyperParams(workload.batch_size, workload.epochs, LEARNING_RATE),
    NNEvalHyperParams(None),
    [Clock()],
    send_metrics_to_platform=False,
)
report(marks, round_losses[-1])
