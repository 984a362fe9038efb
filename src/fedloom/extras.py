"""Libraries that are installed only on request."""

from importlib import import_module
from typing import Any

from fedloom.errors import FedloomError


class MissingExtraError(FedloomError, ImportError):
    """An optional library is not installed. The message has the line that installs it."""


def require(module_name: str, extra: str) -> Any:
    """The imported module, which comes with fedloom's extra of that name."""
    library = module_name.partition(".")[0]
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        # A library that is there but broken keeps its own error.
        if (error.name or "").partition(".")[0] != library:
            raise
        name = library.replace("_", "-")
        raise MissingExtraError(
            f'This needs {name}, which is not installed. Run `pip install {name}`, or `pip install ".[{extra}]"` '
            "in a checkout of fedloom."
        ) from error
