"""What a `type` can name: whatever a namespace makes public, or the user's own code."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle

import fedloom as fl
from fedloom.augment.transforms.base import OnColumn
from fedloom.errors import SettingError, quoted, user_code
from fedloom.experiments.messages import unknown
from fedloom.experiments.models import CNN, MLP, Linear
from fedloom.runs.fingerprints import digest

NAMESPACES = (
    "partition",
    "algorithms",
    "optim",
    "aggregate",
    "augment",
    "metrics",
    "sampling",
    "conditions",
    "privacy",
    "Ray",
    "Clock",
)
_READERS = ("from_table", "from_image_folder", "from_mask_folder", "from_files", "load")
_CODE = re.compile(r"(.+\.py):([^\W\d]\w*)", re.IGNORECASE)


def catalogue(namespaces: Iterable[str]) -> dict[str, Callable[..., Any]]:
    """What can be called, by name. Of two with one name, the earlier namespace's counts."""
    found: dict[str, Any] = {}
    for namespace in namespaces:
        found |= {
            name: each for name, each in public(namespace).items() if name not in found and _is_maker(each)
        }
    return found


def public(namespace: str) -> dict[str, Any]:
    """The names in a public package's `__all__`, or in one of a few other groups."""
    match namespace:
        case "networks":
            return {"Linear": Linear, "MLP": MLP, "CNN": CNN}
        case "generators":
            return {name: each for name, each in public("generative").items() if hasattr(each, "train")}
        case "Ray" | "Clock":
            return {namespace: getattr(fl, namespace)}
        case "data":
            return {name: getattr(fl, name) for name in _READERS} | public("datasets")
        case "losses":
            return dict(inspect.getmembers(import_module("keras").losses, inspect.isclass))
    return {name: getattr(getattr(fl, namespace), name) for name in getattr(fl, namespace).__all__}


def kinds_for(hints: Iterable[Any], key: str) -> list[type]:
    """The classes that fit a key, which has these annotations."""
    if key.endswith(".loss"):
        return [import_module("keras").losses.Loss]
    kinds = [each for each in hints if inspect.isclass(each)]
    # Steps are any callables, and have no class in common.
    return [*kinds, OnColumn, fl.augment.EachExample] if fl.augment.Adder in kinds else kinds


def makes(maker: Callable[..., Any], kinds: Iterable[type]) -> bool:
    """Whether what it gives is of one of these kinds."""
    made = maker if inspect.isclass(maker) else inspect.signature(maker).return_annotation
    return inspect.isclass(made) and issubclass(made, tuple(kinds))


def _is_maker(thing: Any) -> bool:
    if not inspect.isclass(thing):
        return inspect.isfunction(thing) and thing is not fl.algorithms.calibrate
    is_interface = inspect.isabstract(thing) or getattr(thing, "_is_protocol", False)
    return not (is_interface or issubclass(thing, tuple))


def is_code(value: object) -> bool:
    """Whether it has the form `file.py:name`."""
    return isinstance(value, str) and _CODE.fullmatch(value) is not None


def path_in(folder: Path, text: str) -> Path:
    """A path in a file that is in `folder`, which may have been written on Windows."""
    if re.search(r"[\x00-\x1f]", text):
        raise SettingError(f"{quoted(text)} has an escape in it. Write a path with /, or in single quotes.")
    return folder / Path(text.replace("\\", "/")).expanduser()


def run_code(reference: str, folder: Path) -> Any:
    """What `file.py:name` names. The file runs once, and may import its neighbours."""
    file, _, name = reference.rpartition(":")
    path = path_in(folder, file)
    if not path.is_file():
        raise SettingError(f"there is no file {quoted(path)}. Paths start from the experiment file's folder.")
    # A run's manifest leaves out a module whose name begins so, and the project can then be moved.
    key = f"_fedloom_{digest([str(path), path.read_bytes()])}"
    if key not in sys.modules:
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[key] = module = importlib.util.module_from_spec(spec)
        try:
            with user_code(quoted(path)):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[key]
            raise
        cloudpickle.register_pickle_by_value(module)  # No other process could import it by that name.
    names = {name: each for name, each in vars(sys.modules[key]).items() if not name.startswith("__")}
    if name not in names:
        raise SettingError(f"in {quoted(file)} {unknown('name', name, names)}")
    return names[name]
