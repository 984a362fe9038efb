"""Sample clients, train them, fold their updates, and evaluate."""

from fedloom.simulation import conditions, sampling
from fedloom.simulation.memory import Memory
from fedloom.simulation.running import Run
from fedloom.simulation.simulation import Simulation
from fedloom.simulation.state import State

__all__ = ["Memory", "Run", "Simulation", "State", "conditions", "sampling"]
