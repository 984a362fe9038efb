"""Change and add examples."""

from fedloom.augment.schedule import Once, Only
from fedloom.augment.steps import Adder, Context, Step, Transform
from fedloom.augment.view import apply

__all__ = ["Adder", "Context", "Once", "Only", "Step", "Transform", "apply"]
