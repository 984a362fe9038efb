"""Steps that give a client extra rows."""

from fedloom.augment.adders.add import Add
from fedloom.augment.adders.generate import Generate
from fedloom.augment.adders.oversample import Oversample
from fedloom.augment.adders.share import Share
from fedloom.augment.adders.smote import Smote

__all__ = ["Add", "Generate", "Oversample", "Share", "Smote"]
