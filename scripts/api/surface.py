"""What is public: the names in `__all__` from `fedloom` down, and their classes' members, less the tables here."""

import ast
import dataclasses
import enum
import inspect
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

ROOTS = ("fedloom", "fedloom.tff")

# Members that have no underscore because another package of ours uses them. They may change in any release.
INTERNAL = {
    "Adaptive": {"moved"},
    "Aggregator": {"parts"},
    "Clock": {"is_always_available"},
    "DPFTRL": {"first_buffers", "sensitivity", "takes_turns"},
    "DPSGD": {"delta_for", "plan"},
    "DifferentialPrivacy": {"takes_turns"},
    "SecureSum": {"decoded", "step"},
    "ClientRule": {"trains_once"},
    "Algorithm": {"check", "is_personal", "is_plain", "shared", "weight", "weights_for"},
    "AggregationFactory": {"recipe"},
    "ClassGaussian": {"mixture", "scaling"},
    "ConditionalGAN": {"design", "network", "scaling", "weights"},
    "ConditionalVAE": {"design", "network", "scaling", "weights"},
    "Copula": {"bins", "classes"},
    "Description": {"holdings"},
    "Memory": {"stamp", "store", "updated"},
    "Model": {"arrange", "arrange_outputs", "input_columns"},
    "Only": {"allows"},
    "Pool": {"keep", "rows_of"},
    "Simulation": {"check_budget", "engine_of", "needs_secrets", "renewed", "with_secrets"},
    "Turn": {"secrets"},
    "Value": {"each"},
}

# fedloom makes these and hands them over. Their members are public, and their constructors are not.
HANDED_OVER = {
    *("Baselines", "ClientTable", "Description", "Federation", "Run", "State"),
    *("Client", "ClientResult", "ClientUpdate", "Cohort", "Seen", "Turn", "Turnout"),
    *("Batch", "Local", "Network"),
    *("Gain", "Outcome", "Pool", "StudyResult", "StudyRun"),
    *("ClassGaussian", "ConditionalGAN", "ConditionalVAE", "Copula", "Evaluation"),
    *("Computation", "DifferentiallyPrivateFactory", "EncodedSumFactory", "PrivateQuantileEstimationProcess"),
    *("Struct", "TrainingProcess", "Value"),
}

_MERGED = {"NeuralGenerator", "Trainer"}
"""Internal base classes, whose members are listed as their subclass's."""
_DESCRIPTORS = (property, cached_property)
_INTERFACES = {"split"}
"""The methods of protocols, which a class has without inheriting them."""


class Entry(NamedTuple):
    """One public name. `signature` is empty for what is not called, and `doc` for what has no docstring."""

    name: str
    signature: str
    doc: str
    members: tuple["Entry", ...] = ()
    is_field: bool = False
    """A field may be left to its name and its class's docstring."""


def modules(names: tuple[str, ...] = ROOTS) -> Iterator[Any]:
    """The public modules, each before those inside it."""
    for module in map(import_module, names):
        yield module
        inner = [name for name in sorted(module.__all__) if inspect.ismodule(getattr(module, name))]
        yield from modules(tuple(f"{module.__name__}.{name}" for name in inner))


def surface() -> dict[Any, list[Entry]]:
    """Each public module's names. One that is offered twice is described where it is most deeply nested."""
    offered = [
        (module, name, thing)
        for module in modules()
        for name in sorted(module.__all__, key=str.lower)
        if not inspect.ismodule(thing := getattr(module, name))
    ]
    homes: dict[int, str] = {}
    for module, name, thing in sorted(offered, key=lambda each: _rank(each[0])):
        homes.setdefault(id(thing), f"{module.__name__}.{name}")
    found: dict[Any, list[Entry]] = {module: [] for module in modules()}
    for module, name, thing in offered:
        if (home := homes[id(thing)]) != f"{module.__name__}.{name}":
            found[module].append(Entry(name, f" = {home}", f"The same as `{home}`."))
        elif inspect.isfunction(thing):
            found[module].append(Entry(name, _signature(thing), _own_doc(thing)))
        elif inspect.isclass(thing):
            found[module].append(_class(name, thing, homes))
        else:
            value = f" = {thing!r}" if isinstance(thing, str) else ""
            found[module].append(Entry(name, value, _doc_of_value(module.__name__, name)))
    return found


def commands() -> list[Entry]:
    """Each command, with its arguments and options as members."""
    from typer.main import get_command

    from fedloom.cli import app

    def option(parameter: Any) -> Entry:
        name = " / ".join([*parameter.opts, *parameter.secondary_opts])
        name = parameter.metavar if parameter.param_type_name == "argument" else name
        has_default = parameter.default not in (None, False) and not parameter.required
        marks = " ..." * parameter.multiple + f" = {parameter.default}" * has_default
        return Entry(name, marks + " (required)" * parameter.required, parameter.help or "")

    group: Any = get_command(app)
    named = {"fedloom": group} | {f"fedloom {name}": each for name, each in group.commands.items()}
    return [Entry(name, "", each.help or "", tuple(map(option, each.params))) for name, each in named.items()]


def _rank(module: Any) -> tuple[bool, int]:
    """fedloom's own spelling comes before TFF's, and TFF's last one, which is the deeper, before its older ones."""
    return module.__name__.startswith("fedloom.tff"), -module.__name__.count(".")


def _class(name: str, kind: type, public: dict[int, str]) -> Entry:
    assert INTERNAL.get(name, set()) <= {*dir(kind), *_fields(kind)}, f"INTERNAL names what {name} lacks"
    docs = _docs_of_values(inspect.getsourcefile(kind), kind.__name__)
    members = [Entry(field, "", docs.get(field, ""), is_field=True) for field in _fields(kind)]
    inherited = {
        key: value for base in kind.__bases__ if base.__name__ in _MERGED for key, value in vars(base).items()
    }
    for key, value in (inherited | dict(vars(kind))).items():
        function = getattr(value, "__func__", value)
        if not (inspect.isfunction(function) or isinstance(value, _DESCRIPTORS)):
            continue
        doc = _own_doc(function)
        is_inherited = key in _INTERFACES or any(hasattr(base, key) for base in kind.__bases__)
        if (key.startswith("_") and not (key == "__call__" and doc)) or (is_inherited and not doc):
            continue
        is_method = inspect.isfunction(value)
        call = "" if isinstance(value, _DESCRIPTORS) else _signature(getattr(kind, key), skip=is_method)
        members.append(Entry(key, call, doc))
    doc = _own_doc(kind)
    bases = [base.__name__ for base in kind.__mro__[1:] if id(base) in public][:1]
    is_made = not (name in HANDED_OVER or _is_interface(kind) or issubclass(kind, BaseException | enum.Enum))
    signature = (_signature(kind) if is_made else "") + "".join(f": {base}" for base in bases)
    shown = tuple(each for each in members if each.name not in INTERNAL.get(name, ()))
    # A dataclass or a named tuple with no docstring is given its signature as one.
    return Entry(name, signature, "" if doc.startswith(f"{kind.__name__}(") else doc, shown)


def _is_interface(kind: type) -> bool:
    return inspect.isabstract(kind) or getattr(kind, "_is_protocol", False)


def _fields(kind: Any) -> list[str]:
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    if dataclasses.is_dataclass(kind):
        return [each.name for each in dataclasses.fields(kind) if each.init and not each.name.startswith("_")]
    return list(getattr(kind, "_fields", ()))


def _own_doc(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _signature(function: Any, *, skip: bool = False) -> str:
    """Without annotations, whose spelling depends on the versions of Python and NumPy."""
    parameters = [
        each.replace(annotation=each.empty, default=_default(function, each))
        for each in list(inspect.signature(function).parameters.values())[skip:]
        if not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


class _Text(str):
    __repr__ = str.__str__


def _default(owner: Any, parameter: inspect.Parameter) -> Any:
    value = parameter.default
    field = getattr(owner, "__dataclass_fields__", {}).get(parameter.name)
    if field is not None and field.default_factory is not dataclasses.MISSING:
        value = field.default_factory()
    if value is not parameter.empty and (inspect.isclass(value) or inspect.isfunction(value)):
        return _Text(value.__name__ if value.__module__.startswith("fedloom") else "...")
    return _Text(value) if isinstance(value, enum.Enum) else value


def _doc_of_value(module: str, name: str) -> str:
    """A constant or a type alias has its docstring in the source alone, so follow the imports to that."""
    path = inspect.getsourcefile(import_module(module))
    if Path(f"{path}i").exists():  # Lazy names are imported in a stub.
        path = f"{path}i"
    for node in ast.walk(_parsed(path)):
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            return _doc_of_value(f"{module}.{node.module}" if node.level else str(node.module), name)
    return _docs_of_values(path, None).get(name, "")


def _docs_of_values(path: str | None, class_name: str | None) -> dict[str, str]:
    """The strings that follow assignments, in a module or in one of its classes."""
    body = _parsed(path).body
    if class_name is not None:
        body = next(node.body for node in body if isinstance(node, ast.ClassDef) and node.name == class_name)
    docs = {}
    for node, after in pairwise(body):
        match node, after:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                docs[name] = inspect.cleandoc(text)
    return docs


@cache
def _parsed(path: str) -> ast.Module:
    return ast.parse(Path(path).read_bytes())
