"""Sample clients, train them, fold their updates, and evaluate."""

from fedloom.simulation.running import Run
from fedloom.simulation.simulation import Simulation
from fedloom.simulation.state import State

__all__ = ["Run", "Simulation", "State"]
