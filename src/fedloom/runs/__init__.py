"""Run folders: what a run keeps on disk, so that it can be resumed and read. See docs/formats.md."""

from fedloom.runs.folder import RunFolder
from fedloom.runs.states import load_state, save_state

__all__ = ["RunFolder", "load_state", "save_state"]
