"""Functions in a copied network, which a deep copy would leave pointing at the original."""

import types
from typing import Any


def rebound(value: Any, memo: dict[int, Any]) -> Any:
    """A function that closes over the original's layers, made to close over the copy's."""
    if isinstance(value, types.MethodType) and id(value.__self__) in memo:
        return types.MethodType(value.__func__, memo[id(value.__self__)])
    if not isinstance(value, types.FunctionType) or not value.__closure__:
        return memo.get(id(value), value)
    cells = tuple(types.CellType(_enclosed(cell.cell_contents, memo)) for cell in value.__closure__)
    twin = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    twin.__kwdefaults__ = value.__kwdefaults__
    vars(twin).update(vars(value))
    return twin


def _enclosed(value: Any, memo: dict[int, Any]) -> Any:
    return value if isinstance(value, types.FunctionType) else rebound(value, memo)
