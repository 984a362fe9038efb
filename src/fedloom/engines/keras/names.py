"""Names for a Keras network's weights that are the same for every instance of it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fedloom.metrics.foreign import automatic_stem


def named_weights(net: Any) -> dict[str, Any]:
    """The variables of `net.weights` by path, such as `dense_1/kernel`.

    Keras numbers automatic names across the whole process. Here they are numbered within their parent,
    and names that the user chose are kept.
    """
    paths: dict[int, str] = {}
    for path, variable in _walk(net, ""):
        paths.setdefault(id(variable), path)
    return {paths[id(variable)]: variable for variable in net.weights}


def _walk(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    children = layer._flatten_layers(include_self=False, recursive=False)
    inherited = {id(variable) for child in children for variable in child.weights}
    own = [variable for variable in layer.weights if id(variable) not in inherited]
    for name, variable in zip(_renumbered(own), own, strict=True):
        yield prefix + name, variable
    for name, child in zip(_renumbered(children), children, strict=True):
        yield from _walk(child, f"{prefix}{name}/")


def _renumbered(siblings: list[Any]) -> list[str]:
    stems = [automatic_stem(sibling) for sibling in siblings]
    taken = {sibling.name for sibling, stem in zip(siblings, stems, strict=True) if stem is None}
    names: list[str] = []
    counts: Counter[str] = Counter()
    for sibling, stem in zip(siblings, stems, strict=True):
        name = base = stem or sibling.name
        while name in names or (name in taken and name != (None if stem else base)):
            counts[base] += 1
            name = f"{base}_{counts[base]}"
        names.append(name)
    return names
