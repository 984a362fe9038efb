"""A workload as a plain PyTorch loop, with every client's rows on the device. The second argument names that."""

import sys

import torch
from workloads import LEARNING_RATE, WORKLOADS, time_rounds

workload, device = WORKLOADS[sys.argv[1]], sys.argv[2].replace("gpu", "cuda")
clients = [[torch.from_numpy(column).to(device) for column in client] for client in workload.torch_clients()]
net = workload.torch_net(torch.nn).to(device)
optimizer, weights = (
    torch.optim.SGD(net.parameters(), LEARNING_RATE),
    [each.data for each in net.parameters()],
)


def one_round():
    start, mean, losses = [each.clone() for each in weights], list(map(torch.zeros_like, weights)), []
    for x, y in clients:
        torch._foreach_copy_(weights, start)
        for _ in range(workload.epochs):
            for picks in torch.randperm(len(y), device=device).split(workload.batch_size):
                optimizer.zero_grad()
                (loss := torch.nn.functional.cross_entropy(net(x[picks]), y[picks])).backward()
                optimizer.step()
                losses.append(loss.detach())
        torch._foreach_add_(mean, weights, alpha=len(y) / sum(workload.sizes))
    torch._foreach_copy_(weights, mean)
    return torch.stack(losses).mean().item()


time_rounds(one_round)
