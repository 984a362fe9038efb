"""The public face of training, evaluation and runs."""

from os import PathLike
from typing import Any

from fedloom.data.fills import holds_features
from fedloom.data.source import as_id
from fedloom.data.standardize import Standardize
from fedloom.errors import SettingError, UnknownClientError, quoted, warn
from fedloom.evaluation import per_client, pooled
from fedloom.evaluation.models import Models
from fedloom.runs import running
from fedloom.runs.model_folder import write_model
from fedloom.training.private import is_scaled_by
from fedloom.training.state import State
from fedloom.training.trainer import Trainer


class Simulation(Trainer):
    """Federated training of `model` over `clients`.

    `batch_size`, `epochs`, `steps` and `rate_scale` may each be a mapping from client id to value, or a
    function of the id.

    Args:
        clients: The population. It may be None if every `step` is given ready-made batches.
        clients_per_round: How many are drawn for a round, without replacement. None is all of them.
        batch_size: Rows in a step. None is the whole client.
        epochs: Passes over its rows that a client makes in a round; one, if `steps` is not given either.
        steps: Steps that a client takes in a round, whatever its size.
        match_steps: A client takes the steps that it would take with no added rows, and draws from real and
            added rows alike. Without it, an epoch covers them all.
        shuffle: Whether each epoch takes the rows in a new order.
        augment: Transforms and adders, from `fl.augment` or your own.
        rate_scale: What a client's learning rate is multiplied by.
        sampler: One from `fl.sampling`, or a function `(ids, count, round, rng) -> ids`.
            None is `Uniform()`, or `Poisson()` under differential privacy, or `Cyclic()` under DP-FTRL.
        conditions: What goes wrong with some clients, from `fl.conditions`.
        privacy: `fl.privacy.DPSGD(...)`, which protects each row. Whole clients are protected by an aggregator.
        clock: `fl.Clock(...)`, for simulated time. Under FedBuff, `clients_per_round` is how many train at once.
        seed: Fixes the cohorts, the batches, dropout, augmentation, and a model function's weights. Under
            differential privacy, cohorts and noise come from secrets instead.
        workers: Clients that train side by side. None is one for each core. `fl.Ray(...)` is a cluster.
        device: Where they train: "cpu", "gpu", "gpu:1" and so on. None is where the model's framework would.

    Attributes:
        model: As it was given.
        clients: Likewise.
        algorithm: Likewise.
        seed: Likewise.
    """

    run = running.run
    evaluate = pooled.evaluate
    evaluate_clients = per_client.evaluate_clients
    predict = pooled.predict

    def export(self, state: State, client_id: str | None = None) -> Any:
        """A copy of the user's network that holds the state's weights. Under personal layers, name a client."""
        models, engine = Models.of(self, state), self.binding.engine
        if client_id is None:
            models.require(None)
            return engine.export(state.weights)
        if client_id not in state.memory and self.clients is not None and client_id not in self.clients:
            raise UnknownClientError(f"There is no client {quoted(client_id)} to export the model of.")
        models.require(as_id(client_id))
        return engine.export(
            self.algorithm.weights_for(state.weights, state.memory.get(as_id(client_id), {}))
        )

    def save_model(
        self,
        state: State,
        folder: str | PathLike[str],
        client_id: str | None = None,
        *,
        threshold: float | None = None,
    ) -> None:
        """Write the folder that `fedloom predict` and `Predictor` read: the network, the scaling and the coding.

        Args:
            client_id: Whose model to write, under personal layers.
            threshold: With two classes, the probability from which the second is predicted.
        """
        is_scaled = isinstance(self.model.preprocess, Standardize) or self.model.target_scale
        if self.is_private and is_scaled:
            if self.clients is not None and is_scaled_by(self.model, self.clients):
                raise SettingError(
                    "The model's Standardize holds the clients' exact means and deviations, which the folder would "
                    "give away. Fit it to public rows, or take the network alone with export."
                )
            warn(
                "The folder holds the model's Standardize. No epsilon covers the rows that it was fitted to."
            )
        is_mapped = self.clients is not None and not holds_features(self.clients.source)
        write_model(self, self.export(state, client_id), folder, threshold, is_mapped=is_mapped)
