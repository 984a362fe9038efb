"""The manifest, which makes a folder a run's: the settings and data that were declared, and where it ran."""

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.errors import DataError, quoted
from fedloom.evaluation.scoring import parts_of
from fedloom.runs import fingerprints, settings
from fedloom.runs.history import Goal
from fedloom.storage import atomic, locks, versioned
from fedloom.training.cluster import Ray
from fedloom.training.state import State
from fedloom.training.trainer import Trainer

Manifest: TypeAlias = dict[str, Any]

NAME = "manifest.json"
LOCK = ".fedloom-run.lock"
_FIELDS = {"settings": dict, "data": dict, "start": dict, "environments": list}
_LIBRARIES = ("numpy", "jax", "jaxlib", "keras", "torch", "tensorflow", "albumentations", "torchvision")


def read(folder: Path) -> Manifest | None:
    """None for a folder in which a run can begin. One that holds anything else is refused."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise DataError(f"{quoted(folder)} is a file, and a run is kept in a folder. Choose another name.")
    names = {entry.name for entry in folder.iterdir() if entry.suffix != atomic.UNFINISHED}
    if names <= {LOCK, *locks.LITTER}:
        return None
    # Windows removes the lock's file when it is let go.
    is_ours = LOCK in names or any(folder.glob("checkpoints/round-*.json"))
    with suppress(versioned.DamagedError, versioned.ForeignError):
        if NAME in names:
            manifest, is_ours = versioned.read_document(folder / NAME, "run"), True
            if all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items()):
                return versioned.document("run", manifest)
    if is_ours:
        raise versioned.damaged(folder / NAME, fix="Restore it from a copy, or choose another folder.")
    raise DataError(
        f"{quoted(folder)} holds other files and is not a fedloom run, so nothing was written. "
        "Give each run a new or empty folder."
    )


def describe(
    start: State,
    is_start_given: bool,
    held_out: Mapping[str, Federation | Examples],
    goal: Goal,
    trainer: Trainer,
    kept_data: dict[str, Any],
) -> Manifest:
    """`kept_data` has the folder's fingerprints so far, which say how many clients one has to cover."""
    given = {
        "evaluate_every": goal.evaluate_every,
        "minimize": None if goal.maximize else goal.metric,
        "maximize": goal.metric if goal.maximize else None,
    }
    defaults = {"evaluate_every": 1, "minimize": "loss", "maximize": None}
    declared = settings.of_trainer(trainer) | settings.changed(given, defaults)
    net, parameters = trainer.model.net, set(trainer.engine_of(start).parameters)
    declared["model"]["net"] = settings.named(net if hasattr(net, "__qualname__") else type(net))
    declared["model"]["weights"] = {
        name: f"{array.dtype.name} {list(array.shape)}"
        + ("" if name in parameters else f", untrained, {fingerprints.digest(array)}")
        for name, array in start.weights.items()
    }
    if is_start_given:
        declared["start"] = {"round": start.round, "values": fingerprints.digest(vars(start))}

    data = {}
    for name, source in {"clients": trainer.clients, **held_out}.items():
        if isinstance(source, Federation):
            # Where the cohorts are secret, so is which clients were trained on.
            is_whole = name != "clients" or trainer.secrets is not None
            data[name] = fingerprints.of_data(source, kept_data.get(name, {}), is_whole=is_whole)
        else:
            data[name] = fingerprints.of_examples(next(parts_of(source, trainer.model.input_columns))[1])

    return {
        "settings": declared,
        "data": data,
        # A network that the user built draws new weights in each process, unless they seeded it.
        "start": {"weights": fingerprints.digest(start.weights), "repeatable": not settings.is_network(net)},
        "environment": _environment(trainer.device, trainer.settings()["workers"]),
    }


def _environment(device: str, workers: int | Ray) -> dict[str, Any]:
    found = {"fedloom": "unknown", "python": platform.python_version()}
    with suppress(metadata.PackageNotFoundError):
        found["fedloom"] = metadata.version("fedloom")
    found |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if sys.modules.get(name)}
    if "keras" in sys.modules:
        found["keras_backend"] = sys.modules["keras"].backend.backend()
    return found | {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": " ".join(np.show_config("dicts").get("SIMD Extensions", {}).get("found", ())),
        "device": device,
        **({} if device == "cpu" or isinstance(workers, Ray) else {"accelerator": _accelerator()}),
        # A cluster's address has no bearing on the result.
        "workers": f"Ray({workers.actors}, cores={workers.cores})" if isinstance(workers, Ray) else workers,
    }


def _accelerator() -> str:
    """Its model, on which rounding and dropout's draws depend."""
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return str(sys.modules["torch"].cuda.get_device_name())
    is_jax = "keras" in sys.modules and sys.modules["keras"].backend.backend() == "jax"
    return str(sys.modules["jax"].devices()[0].device_kind) if is_jax else "unknown"
