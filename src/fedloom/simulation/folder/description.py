"""What a manifest says of a run: all that fixes its result, and where it ran."""

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any

from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.engines.engine import Engine
from fedloom.errors import ModelError
from fedloom.simulation.evaluation import parts_of
from fedloom.simulation.folder import fingerprints, networks, values
from fedloom.simulation.folder.manifest import Manifest
from fedloom.simulation.folder.states import as_nest
from fedloom.simulation.goal import Goal
from fedloom.simulation.state import State

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation

_LIBRARIES = ("numpy", "jax", "jaxlib", "keras", "torch", "tensorflow")


def describe_run(
    simulation: "Simulation",
    start: State,
    is_start_given: bool,
    held_out: Mapping[str, Federation | Examples],
    goal: Goal,
    kept: Manifest | None,
) -> Manifest:
    """`kept` is the folder's manifest so far, which says how many clients a fingerprint has to cover."""
    defaults, given = values.defaults_of(type(simulation)), simulation.settings()
    arguments = {name: (value, defaults.get(name)) for name, value in given.items() if name != "workers"}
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
        "environment": _environment(simulation.engine_of(start), given["workers"]),
    }


def _model(simulation: "Simulation", start: State) -> dict[str, Any]:
    model, parameters = simulation.model, set(simulation.engine_of(start).parameters)
    defaults = values.defaults_of(type(model))
    described = values.changed(
        {name: (getattr(model, name), defaults[name]) for name in defaults.keys() - {"net"}}
    )
    described = {name: described[name] for name in defaults if name in described}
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


def _environment(engine: Engine, workers: int) -> dict[str, Any]:
    found = {"fedloom": _own_version(), "python": platform.python_version()}
    found |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    if "keras" in sys.modules:
        found["keras_backend"] = sys.modules["keras"].backend.backend()
    return found | {
        "system": f"{platform.system()} {platform.machine()}",
        "device": _device(engine),
        "workers": workers,
    }


def _own_version() -> str:
    try:
        return metadata.version("fedloom")
    except metadata.PackageNotFoundError:
        return "unknown"


def _device(engine: Engine) -> str:
    """Only the engine's own framework is asked, since asking another would have it claim the GPU."""
    framework = type(engine).__module__.removeprefix("fedloom.engines.").partition(".")[0]
    library = sys.modules.get(framework)
    if library is not None and framework == "jax":
        return str(library.devices()[0].device_kind)
    if library is not None and framework == "torch" and library.cuda.is_initialized():
        return str(library.cuda.get_device_name())
    if library is not None and framework == "tensorflow" and library.config.get_visible_devices("GPU"):
        return "gpu"
    return "cpu"
