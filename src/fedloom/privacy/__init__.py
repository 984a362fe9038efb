"""Privacy for single rows. That for whole clients is in `fl.aggregate`."""

from fedloom.privacy.dpsgd import DPSGD

__all__ = ["DPSGD"]
