"""A workload on pfl with PyTorch, on a GPU if there is one. Its extra passes for evaluation are off."""

import itertools
import sys
import time

import torch
from pfl import algorithm
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm.fedprox import FedProx, FedProxParams
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import get_default_device
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from workloads import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, TIMED_ROUNDS, WORKLOADS, report


class Net(torch.nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.layers, self.losses = workload.torch_net(torch.nn), []

    def loss(self, x, y):
        loss = torch.nn.functional.cross_entropy(self.layers(x), y.long())
        self.losses.append(loss.detach())
        return loss

    @torch.no_grad()
    def metrics(self, x, y):
        return {"loss": Weighted(self.loss(x, y).item(), 1)}


class Clock(TrainingProcessCallback):
    def __init__(self, net):
        self.net, self.marks, self.loss = net, [time.perf_counter()], None

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.loss = torch.stack(self.net.losses).mean().item()
        self.net.losses.clear()
        self.marks.append(time.perf_counter())
        return False, Metrics()


def train(workload, clients, name, rounds, cohort):
    """The trained network's clock. Clients take turns."""
    device = get_default_device()
    clients = [[torch.from_numpy(column).to(device) for column in client] for client in clients]

    def shuffled(index):
        x, y = clients[index]
        order = torch.randperm(len(y))
        return Dataset([x[order], y[order]], user_id=str(index))

    usual, postprocessor = (rounds, 10**6, cohort, None), WeightByDatapoints()
    method, settings = algorithm.FederatedAveraging(), algorithm.NNAlgorithmParams(*usual)
    if name == "scaffold":
        method, settings = SCAFFOLD(), SCAFFOLDParams(*usual, len(clients), False, InMemoryUserStateStorage())
    elif name == "fedprox":
        method, settings = FedProx(), FedProxParams(*usual, 0.01)
    elif name == "dp":
        postprocessor = CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP_NORM, NOISE_MULTIPLIER))
    net, turns = Net(workload).to(device), itertools.cycle(range(len(clients)))
    method.run(
        settings,
        SimulatedBackend(
            FederatedDataset(shuffled, lambda: next(turns)), None, postprocessors=[postprocessor]
        ),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1.0)),
        NNTrainHyperParams(workload.batch_size, workload.epochs, LEARNING_RATE),
        NNEvalHyperParams(None),
        [clock := Clock(net)],
        send_metrics_to_platform=False,
    )
    return clock


if __name__ == "__main__":
    chosen, (name,) = WORKLOADS[sys.argv[1]], sys.argv[2:] or ["fedavg"]
    done = train(chosen, chosen.torch_clients(), name, 1 + TIMED_ROUNDS, len(chosen.sizes))
    report(done.marks, done.loss)
