"""fedloom's own format: a folder of Arrow IPC files with an index and a manifest. See docs/formats.md."""

from fedloom.formats.store.write import save

__all__ = ["save"]
