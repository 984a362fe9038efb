"""What a manifest says of a run: all that fixes its result, and where it ran."""

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any

from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.errors import ModelError
from fedloom.simulation.cluster import Ray
from fedloom.simulation.evaluation import parts_of
from fedloom.simulation.folder import fingerprints, networks, values
from fedloom.simulation.folder.manifest import Manifest
from fedloom.simulation.folder.states import as_nest
from fedloom.simulation.goal import Goal
from fedloom.simulation.state import State

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation

_LIBRARIES = ("numpy", "jax", "jaxlib", "keras", "torch", "tensorflow")
_WHERE = ("device", "workers")
"""The arguments that say where a run trains. They may change when it is resumed."""


def describe_run(
    simulation: "Simulation",
    start: State,
    is_start_given: bool,
    held_out: Mapping[str, Federation | Examples],
    goal: Goal,
    kept: Manifest | None,
) -> Manifest:
    """`kept` is the folder's manifest so far, which says how many clients a fingerprint has to cover."""
    # Where a subclass has another default, Simulation's own comes last and counts.
    defaults = {name: v for kind in type(simulation).__mro__ for name, v in values.defaults_of(kind).items()}
    given = simulation.settings()
    arguments = {name: (value, defaults.get(name)) for name, value in given.items() if name not in _WHERE}
    arguments["evaluate_every"] = goal.evaluate_every, 1
    arguments["minimize"] = None if goal.maximize else goal.metric, "loss"
    arguments["maximize"] = goal.metric if goal.maximize else None, None
    settings = {"model": _model(simulation, start)} | values.changed(arguments)
    if is_start_given:
        settings["start"] = {"round": start.round, "values": fingerprints.digest(as_nest(start))}

    data = {}
    for name, source in {"clients": simulation.clients, **held_out}.items():
        if isinstance(source, Federation):
            read = None if kept is None else kept["data"].get(name, {}).get("clients_read")
            data[name] = fingerprints.of_federation(source, read)
        elif source is not None:
            data[name] = fingerprints.of_examples(next(parts_of(source, simulation.model.input_columns))[1])

    # A network that the user built draws new weights in each process, unless they seeded it.
    repeatable = not networks.is_network(simulation.model.net)
    return {
        "settings": settings,
        "data": data,
        "start": {"weights": fingerprints.digest(start.weights), "repeatable": repeatable},
        "environment": _environment(simulation.device, given["workers"]),
    }


def _model(simulation: "Simulation", start: State) -> dict[str, Any]:
    model, parameters = simulation.model, set(simulation.engine_of(start).parameters)
    defaults = values.defaults_of(type(model))
    del defaults["net"]
    described = values.changed({name: (getattr(model, name), default) for name, default in defaults.items()})
    # A network that cannot be copied is known by its weights' names and shapes alone.
    with suppress(ModelError):
        described["net"] = values.structure(
            model.net if networks.is_network(model.net) else simulation.export(start)
        )
    described["weights"] = {
        name: f"{array.dtype.name} {list(array.shape)}"
        + ("" if name in parameters else f", untrained, {fingerprints.digest(array)}")
        for name, array in start.weights.items()
    }
    return described


def _environment(device: str, workers: int | Ray) -> dict[str, Any]:
    found = {"fedloom": _own_version(), "python": platform.python_version()}
    found |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    if "keras" in sys.modules:
        found["keras_backend"] = sys.modules["keras"].backend.backend()
    return found | {
        "system": f"{platform.system()} {platform.machine()}",
        "device": device,
        # A cluster's address has no bearing on the result.
        "workers": f"Ray({workers.actors}, cores={workers.cores})" if isinstance(workers, Ray) else workers,
    }


def _own_version() -> str:
    try:
        return metadata.version("fedloom")
    except metadata.PackageNotFoundError:
        return "unknown"
