"""Tables, as people save them, turned into `x` and `y`."""

from fedloom.data.table.clients import from_table

__all__ = ["from_table"]
