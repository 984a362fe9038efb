"""Evaluation client by client."""

from typing import TYPE_CHECKING, Any

from fedloom.data.examples import count_real_rows
from fedloom.data.federation import Federation
from fedloom.simulation.state import State

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation


def evaluate_clients(self: "Simulation", state: State, clients: Federation) -> dict[str, dict[str, Any]]:
    """Each client's own loss and metrics."""
    examples = ((client_id, clients.peek(client_id)) for client_id in clients)
    return {client_id: self.evaluate(state, rows) for client_id, rows in examples if count_real_rows(rows)}
