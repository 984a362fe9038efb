"""Random numbers of each client's own, where the global generators would be shared by all threads and clients."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fedloom.engines.torch.hardware import Hardware
from fedloom.global_generators import SEEDING

# To swap its bit generator takes a hundredth of the time that copying its state does. The stubs lack those calls.
_NUMPY: Any = np.random
_LEVELS = 2**32
_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Draws:
    """Dropout masks, and `local`'s noise. A client's are the same whether it trains alone or in a stack."""

    def __init__(self, hardware: Hardware, seeds: Sequence[int] = (0,)) -> None:
        self._hardware = hardware
        self.seed(seeds)

    def serve(self, module: Any) -> None:
        """Have the module's dropout layers draw from here."""
        for part in module.modules():
            if type(part) in _LAYERS:
                part.forward = partial(self._dropout, part)

    def seed(self, seeds: Sequence[int]) -> None:
        """Start afresh, with a seed for each client. Most need no generator, so those are made when needed."""
        self._seeds, self.for_masks, self._for_noise = seeds, dict[int, Any](), dict[int, Any]()
        self.choose([0], None)

    def choose(self, clients: Sequence[int], marker: Any, lengths: Sequence[int] = ()) -> None:
        """Draw for these clients. `marker` is None, or under vmap any tensor with an axis of clients.

        With `lengths` their batches are end to end, each padded after so many rows. Padding draws nothing.
        """
        self._clients, self._marker, self._lengths = clients, marker, lengths

    def position(self) -> Callable[[], None]:
        """A function that brings the masks back to where they are now."""
        on_device = self._hardware.accelerated
        states = {
            client: (x, x.get_state() if on_device else x.state) for client, x in self.for_masks.items()
        }

        def rewind() -> None:
            self.for_masks = {client: generator for client, (generator, _) in states.items()}
            for generator, state in states.values():
                generator.set_state(state) if on_device else setattr(generator, "state", state)

        return rewind

    def noise(self, kind: str, shape: tuple[int, ...]) -> Any:
        def draw() -> Any:
            generators = self._each(self._for_noise, lambda seed: np.random.default_rng([seed, 1]))
            methods = (each.standard_normal if kind == "normal" else each.random for each in generators)
            drawn = np.stack([method(shape, np.float32) for method in methods])
            return torch.from_numpy(drawn).to(self._hardware.place)

        return self._own(draw)

    def _dropout(self, layer: Any, input: Any) -> Any:
        x = input
        if not layer.training or layer.p in (0, 1):
            return type(layer).forward(layer, x)
        # The axes with draws of their own. Without an axis of rows, two of the layers take the first for channels.
        own = {nn.Dropout: x.ndim, nn.Dropout1d: x.ndim - 1, nn.Dropout2d: 2, nn.Dropout3d: 1 + (x.ndim == 5)}
        rest = (*x.shape[1 : own[type(layer)]], *[1] * (x.ndim - own[type(layer)]))
        shape = (len(self._clients), x.shape[0] // (len(self._lengths) or 1), *rest)
        draw = partial(self._on_device if self._hardware.accelerated else self._on_host, shape, layer.p)
        mask = (draw().flatten(0, 1) if self._lengths else self._own(draw)).to(x.dtype)
        return x.mul_(mask) if layer.inplace else x * mask

    def _on_host(self, shape: tuple[int, ...], rate: float) -> Any:
        scales, generators = np.zeros(shape, np.float32), self._each(self.for_masks, np.random.SFC64)
        for own, bits in zip(self._unpadded(scales), generators, strict=True):
            words = bits.random_raw((own.size + 1) // 2).view(np.uint32)[: own.size].reshape(own.shape)
            np.multiply(words >= int(rate * _LEVELS), np.float32(1 / (1 - rate)), out=own)
        return torch.from_numpy(scales)

    def _on_device(self, shape: tuple[int, ...], rate: float) -> Any:
        kept = torch.zeros(shape, dtype=torch.float32, device=self._hardware.place)
        generators = self._each(self.for_masks, self._hardware.generator)
        for own, generator in zip(self._unpadded(kept), generators, strict=True):
            own.bernoulli_(1 - rate, generator=generator)
        return kept.div_(1 - rate)

    def _unpadded(self, masks: Any) -> Any:
        return [masks[at, :length] for at, length in enumerate(self._lengths)] or masks

    def _own(self, draw: Callable[[], Any]) -> Any:
        return draw()[0] if self._marker is None else _OneEach.apply(self._marker, draw)

    def _each(self, generators: dict[int, Any], make: Callable[[int], Any]) -> list[Any]:
        for client in set(self._clients) - generators.keys():
            generators[client] = make(self._seeds[client])
        return [generators[client] for client in self._clients]


class _OneEach(torch.autograd.Function):  # type: ignore[misc]
    """Steps outside vmap, which refuses random draws, and gives each client its row of `draw()`."""

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Nothing is kept, but vmap asks for this method."""

    @staticmethod
    def vmap(_info: Any, _axes: Any, _marker: Any, draw: Any) -> tuple[Any, int]:
        return draw(), 0


class GlobalGenerators:
    """One client's states for Python's, NumPy's and torch's global generators, which its objective may draw from.

    Clients that train side by side take turns to have theirs in place.
    """

    def __init__(self, hardware: Hardware, seed: int) -> None:
        self._torch, self._turn, self._is_held = hardware.global_generators(), ExitStack(), False
        own = [torch.Generator(each.device).manual_seed(seed).get_state() for each in self._torch]
        self._aside: Any = random.Random(seed).getstate(), np.random.PCG64(seed), own
        self._first = self._summary()

    def were_used(self) -> bool:
        return self._summary() != self._first

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._turn:
            self._take_turn()
            yield

    @contextmanager
    def released(self) -> Iterator[None]:
        """For code that surely draws nothing."""
        was_held = self._is_held
        self._turn.close()
        try:
            yield
        finally:
            if was_held:
                self._take_turn()

    def _take_turn(self) -> None:
        self._turn.enter_context(SEEDING)
        self._swap()
        self._turn.callback(self._swap)

    def _swap(self) -> None:
        python, bits, states = self._aside
        self._aside = random.getstate(), _NUMPY.get_bit_generator(), [x.get_state() for x in self._torch]
        self._is_held = not self._is_held
        random.setstate(python)
        _NUMPY.set_bit_generator(bits)
        for generator, state in zip(self._torch, states, strict=True):
            generator.set_state(state)

    def _summary(self) -> object:
        python, bits, states = self._aside
        return python, bits.state, [state.numpy().tobytes() for state in states]
