"""Conditions: what goes wrong with some clients. Pass a list as `Simulation(conditions=...)`."""

from fedloom.training.clock import LogNormal
from fedloom.training.conditions import Condition, DropOut, FlipLabels, ScaleUpdates, Stragglers, Visit

__all__ = ["Condition", "DropOut", "FlipLabels", "LogNormal", "ScaleUpdates", "Stragglers", "Visit"]
