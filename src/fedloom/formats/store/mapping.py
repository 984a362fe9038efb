"""A file mapped into memory, of which only a bounded part stays in the process."""

import ctypes
import mmap
import sys
from pathlib import Path

import pyarrow as pa

_MOST_BYTES = 2**28
_AROUND_A_READ = 2**18


class MappedFile:
    """Linux maps the pages around each read too, so a long run's small reads would make all the file resident."""

    def __init__(self, path: Path) -> None:
        # Arrow's map and not Python's, which one of Arrow's threads might let go of while Python exits.
        self.source = pa.memory_map(str(path))
        self._whole, self._touched = self.source.read_buffer(), 0

    def will_read(self, size: int) -> None:
        """Now and then the pages are let go. They stay in the system's cache, and arrays over them stay valid."""
        self._touched += size + _AROUND_A_READ
        if sys.platform == "linux" and min(self._touched, self._whole.size) > _MOST_BYTES:
            self._touched = size
            start, length = ctypes.c_void_p(self._whole.address), ctypes.c_size_t(self._whole.size)
            ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)
