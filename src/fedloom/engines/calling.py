"""Calling a network of any framework: which output is which head's, and what to say when it fails."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fedloom.engines.model import Model
from fedloom.errors import FedloomError, ModelError, quoted


def chosen(model: Model, outputs: Any, names: Sequence[str] = ()) -> Any:
    """The output that `model.output` names. `names` are those of outputs that come as a list."""
    key, is_one = model.output, [head.key for head in model.heads] == [None]
    if key is None and is_one and isinstance(outputs, Mapping) and "logits" in outputs:
        key = "logits"
    if key is None or hasattr(outputs, "shape"):
        return outputs
    listed = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
    keys = list(outputs if isinstance(outputs, Mapping) else getattr(outputs, "_fields", names))
    if (place := keys.index(key) if key in keys else key) not in range(-len(listed), len(listed)):
        raise ModelError(f"output={key!r}, but the model's outputs are {keys or list(range(len(listed)))}.")
    return listed[int(place)]


def by_head(model: Model, outputs: Any, names: Sequence[str] = ()) -> list[Any]:
    """One output for each head."""
    keys, outputs = [head.key for head in model.heads], chosen(model, outputs, names)
    if isinstance(outputs, list | tuple):
        named = names and isinstance(keys[0], str)
        outputs = dict(zip(names if named else range(len(outputs)), outputs, strict=True))
    found = dict(outputs) if isinstance(outputs, Mapping) else {None: outputs}
    if len(found) == len(keys) == 1:
        return list(found.values())
    if not found.keys() >= set(keys):
        raise ModelError(
            f"the model's outputs are {list(found)}, but target={model.target!r}. "
            "Give target a column for each output, as a list or a dict, or name the one to use with output=."
        )
    return [found[key] for key in keys]


def positions_of(output: Any, real: Any) -> Any:
    """`Feed.real` if this output has a value for each position, and otherwise None."""
    if real is None or len(output.shape) < 3 or output.shape[1] not in (None, real.shape[1]):
        return None
    return real


@contextmanager
def explaining_model(
    model: Model, shapes: Sequence[Any], declared: Sequence[Any] = (), advice: str = ""
) -> Iterator[None]:
    try:
        yield
    except FedloomError:
        raise
    except Exception as error:
        given = ", ".join(
            f"{quoted(name)} with rows of shape {tuple(shape)}"
            for name, shape in zip(model.input_columns, shapes, strict=True)
        )
        takes = f", and it takes {', '.join(map(str, declared))}" if declared else ""
        raise ModelError(
            f"the model failed on {given}{takes}. If the shape is the cause, change the model's input, or "
            f"reshape with fl.Model(..., preprocess=...).{advice} {type(error).__name__}: {error}"
        ) from error


@contextmanager
def explaining_loss(target: Any, output: Any) -> Iterator[None]:
    try:
        yield
    except FedloomError:
        raise
    except Exception as error:
        raise ModelError(
            f"the loss failed on labels of shape {tuple(target.shape)} and outputs of shape "
            f"{tuple(output.shape)}, with {type(error).__name__}: {error}"
        ) from error
