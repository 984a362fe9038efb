"""A copy of a known module, which serves one thread at a time."""

from typing import Any, Literal, TypeAlias

from fedloom.engines.torch.dense import DenseLayers
from fedloom.engines.torch.draws import Draws
from fedloom.engines.torch.net import TorchNet
from fedloom.engines.torch.shortcuts import Products, suit_stacks, take_shortcuts
from fedloom.engines.torch.weights import duplicate, registered
from fedloom.trees import Tree

Role: TypeAlias = Literal["inference", "trial", "alone", "stacked", "dense"]


class Replica:
    def __init__(self, net: TorchNet, template: Any, role: Role) -> None:
        self.module = duplicate(template, views=True)
        self.draws, self.products = Draws(net.hardware), Products()
        self._places = {name: (holder, key) for name, holder, key in registered(self.module)}
        if role == "inference":
            self.module.eval()
        else:
            self.draws.serve(self.module)
        if role == "alone" and not net.hardware.accelerated:
            take_shortcuts(self.module, self.products, net.model.head)
        if role == "stacked":
            suit_stacks(self.module)
        self.dense = DenseLayers(self.module) if role == "dense" else None

    def __getitem__(self, name: str) -> Any:
        holder, key = self._places[name]
        return holder[key]

    def load(self, tensors: Tree) -> None:
        """The module takes these very tensors for its weights."""
        for name, tensor in tensors.items():
            holder, key = self._places[name]
            holder[key] = tensor
