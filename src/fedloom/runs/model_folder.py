"""A trained model's folder: its network, and what it needs on new rows."""

from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedloom.backend import is_keras
from fedloom.data import fills
from fedloom.data.examples import copy
from fedloom.data.standardize import Standardize
from fedloom.engines.engine import ClassAxis
from fedloom.engines.feed import make_feed, preprocessed
from fedloom.engines.layout import aligned_labels
from fedloom.errors import SettingError, name_of, real_number
from fedloom.runs.documents import check_ours, write_json
from fedloom.storage import atomic
from fedloom.training.trainer import Trainer

ABOUT, KERAS, TORCH = "model.json", "model.keras", "model.safetensors"
NEWEST = 2
"""The version of a folder that has a key which changes its predictions, and which version 1 lacks."""


def write_model(
    sim: Trainer,
    net: Any,
    to: str | PathLike[str],
    threshold: float | None,
    *,
    is_mapped: bool,
    public_fills: bool = False,
) -> None:
    """`net` is as `export` gives it.

    Args:
        is_mapped: Whether a view has changed the inputs, so that the encoding no longer leads to them.
        public_fills: Whether a table's means may be written under privacy.
    """
    model, folder, labels = sim.model, Path(to).expanduser(), sim.binding.engine.labels
    if len(model.heads) != 1 or sim.loader.first is None:
        raise SettingError("Only a model with one target, which has met some rows, is saved so. Use export.")
    classes, (head,), scaling = class_names(sim), model.heads, model.preprocess
    if threshold is not None and len(classes or ()) != 2:
        raise SettingError("A threshold is for a model that tells two classes apart.")
    check_ours(folder, "an exported model", ABOUT, "model", NEWEST)
    encoding = sim.clients.encoding if sim.clients and not is_mapped else None
    if sim.is_private and not public_fills and encoding and encoding.get("fills_by_mean"):
        encoding = fills.with_fills(encoding, None)
    about = {
        "input": model.inputs,
        "classes": classes,
        "logits": False if labels[0].activation in ("sigmoid", "softmax") else labels[0].logits,
        "class_axis": _class_axis(sim),
        "encoding": encoding,
        "scaling": scaling.to_dict() if isinstance(scaling, Standardize) else None,
        "preprocess": None if scaling is None or isinstance(scaling, Standardize) else name_of(scaling),
    }
    later = {
        "output": head.key if model.output is None else model.output,
        "target_scale": head.scale and head.scale.to_dict(),
        "threshold": None if threshold is None else real_number("threshold", threshold, 0, 1, ends="[]"),
        "multi_label": ((labels[0].kind or labels[0].read_as) == "binary" and classes is None) or None,
    }
    later = {key: value for key, value in later.items() if value is not None}
    is_later = later or not isinstance(model.inputs, str) or (encoding or {}).get("version", 1) > 1
    content = _keras_file(net) if is_keras(net) else _torch_file(net)
    # With the old weights gone first, a failure cannot leave them beside the new classes and scaling.
    for name in KERAS, TORCH:
        (folder / name).unlink(missing_ok=True)
    write_json(folder / ABOUT, "model", about | later | ({"version": NEWEST} if is_later else {}))
    atomic.save(folder / (KERAS if is_keras(net) else TORCH), content)


def class_names(sim: Trainer) -> list[str] | None:
    """A name for each class that the model tells apart. None unless it picks one class for its one target."""
    named, count = (sim.clients and sim.clients.classes) or (), sim.binding.num_classes
    if len(sim.model.heads) != 1 or not count:
        return None
    return [named[i] if i < len(named) else str(i) for i in range(count)]


def _class_axis(sim: Trainer) -> ClassAxis | None:
    assert sim.loader.first is not None
    engine = sim.binding.engine
    aligned, _ = aligned_labels(
        engine, make_feed(engine, preprocessed(sim.model, copy(sim.loader.first[1]), "export"))
    )
    return aligned and aligned.axis


def _keras_file(net: Any) -> bytes:
    with TemporaryDirectory() as scratch:
        net.save(Path(scratch, KERAS))
        return Path(scratch, KERAS).read_bytes()


def _torch_file(net: Any) -> bytes:
    import safetensors.torch

    # Copies, since the format has no tied weights.
    weights = {name: value.cpu().contiguous().clone() for name, value in net.state_dict().items()}
    return safetensors.torch.save(weights)
