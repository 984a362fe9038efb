"""The device that torch trains on, and what is done differently on a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fedloom.engines.device import CPU, Device, require_present
from fedloom.engines.global_seeds import seeded_alone
from fedloom.errors import ModelError, SettingError
from fedloom.global_generators import seeded_torch

_AUTOCAST = ContextVar("autocast", default=False)
_FIX = "Leave out device, or install a build of torch for CUDA."


def device_of(module: Any) -> Any:
    """The torch device that holds the module's weights."""
    found = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    if len(found) > 1:
        places = " and ".join(sorted(map(str, found)))
        raise ModelError(f"The model's weights are on {places}. Move them to one device with net.to(...).")
    place = found.pop() if found else torch.device("cpu")
    if place.type == "meta":
        raise ModelError('The model is on the "meta" device, so its weights have no values. Load them first.')
    return place


class Hardware:
    """The device that was asked for, or else `home`, the torch device that the user's network is on."""

    def __init__(self, asked: Device | None, home: Any) -> None:
        if asked is None and home.type not in ("cpu", "cuda"):
            raise ModelError(
                f'The model is on "{home}", but torch modules train on the CPU or with CUDA. Pass device="cpu".'
            )
        self.device = asked or (CPU if home.type == "cpu" else Device("gpu", home.index))
        if self.device != CPU:
            gpus = [Device("gpu", number) for number in range(torch.cuda.device_count())]
            require_present(self.device, [CPU, *gpus], "torch", _FIX)
            # Until then, torch lists no generators for its GPUs.
            torch.cuda.init()
        self.place = torch.device("cpu") if self.device == CPU else torch.device("cuda", self.device.number)
        self._gpus = [] if self.device == CPU else [self.device.number]

    @property
    def accelerated(self) -> bool:
        """Whether to train as suits a GPU. Tests turn it on for the CPU."""
        return self.device != CPU

    def free_bytes(self) -> int:
        """A GPU's free memory, with what torch holds but does not use."""
        spare = torch.cuda.memory_reserved(self.place) - torch.cuda.memory_allocated(self.place)
        return int(torch.cuda.mem_get_info(self.place)[0] + spare)

    def generator(self, seed: int) -> Any:
        return torch.Generator(self.place).manual_seed(seed)

    def global_generators(self) -> list[Any]:
        return [torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in self._gpus)]

    def position(self) -> Callable[[], Any]:
        """A function that brings torch's global generators back to where they are now."""
        states = [(generator, generator.get_state()) for generator in self.global_generators()]
        return lambda: [generator.set_state(state) for generator, state in states]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """`seeded_alone`, with the GPU's generator as well."""
        with seeded_alone(seed), seeded_torch(seed, self._gpus):
            yield

    @property
    def autocasts(self) -> bool:
        """Within `in_use`: whether the caller has autocast on."""
        return _AUTOCAST.get()

    def autocast(self, call: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        """Call the network under the caller's autocast, if any. Its outputs then come back in float32."""
        if not self.autocasts:
            return call(*inputs, **named)
        # The cache would keep its casts of the weights from before a step.
        with torch.autocast(self.place.type, torch.bfloat16, cache_enabled=False):
            outputs = call(*inputs, **named)
        return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, outputs)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For calling the user's network: "cuda" means this GPU, and its convolutions repeat exactly.

        The caller's autocast is kept for `autocast`, since it is not meant for gradients and optimizers.
        """
        with ExitStack() as restore:
            if torch.is_inference_mode_enabled():
                restore.enter_context(torch.inference_mode(False))
            if torch.is_autocast_enabled(kind := "cpu" if self.device == CPU else "cuda"):
                if torch.get_autocast_dtype(kind) != torch.bfloat16:
                    raise SettingError(
                        "torch.autocast is on for float16, in which small gradients are lost unless the loss is "
                        "scaled. Give it dtype=torch.bfloat16."
                    )
                restore.enter_context(torch.autocast(kind, enabled=False))
                restore.callback(_AUTOCAST.reset, _AUTOCAST.set(True))
            if self.place.type == "cuda":
                restore.enter_context(torch.cuda.device(self.place))
            if self.accelerated:
                restore.enter_context(_REPEATABLE)
            yield


class _Repeatable:
    """Holds cuDNN to deterministic algorithms. The settings are the process's, so the last thread out resets them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        cudnn = torch.backends.cudnn
        with self._lock:
            if not self._users:
                self._before = cudnn.deterministic, cudnn.benchmark
                cudnn.deterministic, cudnn.benchmark = True, False
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = self._before


_REPEATABLE = _Repeatable()
