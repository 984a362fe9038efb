"""Warnings that point at the user's own line, however deep in fedloom they arise."""

import inspect
import warnings

from fedloom.errors import FedloomWarning


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "fedloom":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FedloomWarning, stacklevel=level)
