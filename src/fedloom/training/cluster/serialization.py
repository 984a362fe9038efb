"""Python values on their way between processes: closures, networks and arrays."""

import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import SettingError, name_of, quoted
from fedloom.global_generators import SEEDING

_SHARED_BYTES = 2**12


class Packed(NamedTuple):
    """Made of arrays, which Ray's object store hands to every process of a machine without a copy."""

    pickled: Array
    shared: list[Array]

    def open(self) -> Any:
        return pickle.loads(self.pickled.data, buffers=self.shared)


def pack(value: object, *, share: bool = False) -> Packed:
    """With `share`, arrays that are read-only in any case stay in the object store, and keep it there."""
    return _Pickler(share).pack(value)


def pack_parts(parts: Mapping[str, object], value: object) -> Packed:
    """`value`, packed and shared, or an error that names the one of its `parts` that cannot travel."""
    try:
        return pack(value, share=True)
    except Exception:
        for name, part in parts.items():
            _check(name, part)
        raise


@contextmanager
def tied_to(net: object) -> Iterator[None]:
    """Code that knows a torch module by a global name is packed with that very module, and not imported again."""
    if "torch" in sys.modules and not _is(net, "keras", "Layer"):
        from fedloom.engines.torch.known import has_global_hooks

        if has_global_hooks():
            raise SettingError(
                "torch has a hook for all modules of this process, which worker processes would not have. "
                "Register it on the model's own layers."
            )
    with ExitStack() as undo:
        if _is(net, "torch.nn", "Module"):
            from fedloom.engines.torch.pickling import modules_naming

            # Another thread's simulation may have the module on loan.
            undo.enter_context(SEEDING)
            for module in modules_naming(net):
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, share: bool) -> None:
        self._file, self._shared = io.BytesIO(), list[Array]()
        self.functions: list[FunctionType] = []
        self._of_tensors: Any = None
        # Not a method: the cycle would hold a copy of everything until the next garbage collection.
        shared = self._shared

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if not (share and (raw := buffer.raw()).readonly and raw.nbytes >= _SHARED_BYTES):
                return True
            shared.append(np.frombuffer(raw, np.uint8))
            return False

        super().__init__(self._file, protocol=5, buffer_callback=stays_inside)

    def pack(self, value: object) -> Packed:
        self.dump(value)
        return Packed(np.frombuffer(self._file.getvalue(), np.uint8), self._shared)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            self.functions.append(value)
        elif isinstance(value, CodeType):
            # cloudpickle leaves out the name of the file, which a worker's tracebacks and warnings need.
            return marshal.loads, (marshal.dumps(value),)
        elif _is(value, "torch", "Tensor") or (
            _is(value, "torch.nn", "Module") and not _is(value, "keras", "Layer")
        ):
            from fedloom.engines.torch.pickling import Reducer

            self._of_tensors = self._of_tensors or Reducer()
            if (found := self._of_tensors(value)) is not None:
                return found
        elif "keras" in sys.modules and not isinstance(value, np.ndarray):
            from fedloom.engines.keras.copies import reduced

            if (found := reduced(value)) is not None:
                return found
        return super().reducer_override(value)


def _is(value: object, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _check(name: str, part: object) -> None:
    pickler = _Pickler(share=True)
    try:
        pickler.pack(part)
    except Exception as error:
        holder = next(filter(None, map(_culprit, reversed(pickler.functions))), "")
        raise SettingError(
            f"{name} cannot be sent to worker processes{holder} ({type(error).__name__}: {error}). Open files, locks, "
            "connections and running generators cannot leave a process: make them inside the function that "
            "uses them."
        ) from error


def _culprit(function: FunctionType) -> str:
    """Which variable holds this function back, if one does."""
    if _travels(function):
        return ""
    used = inspect.getclosurevars(function)
    stuck = (name for name, value in {**used.globals, **used.nonlocals}.items() if not _travels(value))
    return next((f": the function {name_of(function)} uses {quoted(name)}" for name in stuck), "")


def _travels(value: object) -> bool:
    try:
        pack(value, share=True)
    except Exception:
        return False
    return True
