"""A GAN trained across clients: the discriminator in ordinary rounds, the generator on the server.

The generator meets the clients only through the aggregated discriminator, so whatever privacy the
aggregator gives to that holds for the generator too (Augenstein et al., 2020).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.algorithms import Algorithm, fedavg
from fedloom.algorithms.averaging import AnyAggregator
from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.data.source import Source
from fedloom.engines.model import Model
from fedloom.generative.holdings import Holdings
from fedloom.generative.networks import generate, keras_discriminator
from fedloom.generative.rows import Form
from fedloom.generative.training import BATCH_SIZE, OPTIMIZER, draw_evenly, generator_step
from fedloom.optim import SGD
from fedloom.simulation import Simulation
from fedloom.trees import Tree, each

_CLIENT_STEPS, _CLIENT_BATCH_SIZE = 3, 16
_GENERATOR_STEPS = 2


def algorithm(aggregator: AnyAggregator) -> Algorithm:
    """Adam on the server takes steps of its own size, so a small clipping norm does not slow the discriminator."""
    return fedavg(SGD(0.05), OPTIMIZER, aggregator=aggregator, weighting="uniform")


@dataclass
class Pairs(Source):
    """What each client trains on in a round: real rows, each beside a generated row of the same class.

    With fakes of classes that it lacks, a client would teach the discriminator that those are always fake.
    """

    holdings: Holdings
    form: Form
    seed: int
    generator: Tree
    round: int = 0

    @property
    def ids(self) -> Sequence[str]:
        return self.holdings.ids

    def read(self, client_id: str) -> Examples:
        if (part := self.holdings.read(client_id, self.form)) is None:
            return {}
        (rows, classes), game = part, self.form.game
        rng = seeds.rng(self.seed, "gan/pairs", self.round, client_id)
        batch = draw_evenly(classes, rng)(_CLIENT_STEPS * _CLIENT_BATCH_SIZE)
        draw = game.draw(classes[batch], rng)
        made = generate(self.generator, draw.noise, draw.one_hot, game.bounded)
        pair = np.stack([self.form.scaling.encode(rows[batch], rng), made], axis=1) + draw.jitter[:, None]
        return {
            "pair": pair,
            "one_hot": draw.one_hot,
            "is_real": np.tile(np.array([1, 0], np.float32), (len(batch), 1)),
        }


def train_on_clients(
    holdings: Holdings,
    form: Form,
    algorithm: Algorithm,
    rounds: int,
    clients_per_round: int | None,
    seed: int,
    workers: int | None,
    advance: Callable[[], None],
) -> tuple[Tree, dict[str, Any]]:
    """The generator, and the metrics of the last round."""
    import keras

    game, rng = form.game, seeds.rng(seed, "gan/train")
    generator, average, discriminator = game.begin(rng)
    net = keras_discriminator(each(np.array, discriminator.weights), game.width, game.num_classes)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    pairs = Pairs(holdings, form, seed, generator.weights)
    simulation = Simulation(
        Model(net, loss, inputs=["pair", "one_hot"], target="is_real"),
        Federation(pairs),
        algorithm,
        clients_per_round=clients_per_round,
        batch_size=_CLIENT_BATCH_SIZE,
        shuffle=False,
        seed=seed,
        workers=workers,
    )
    state = simulation.init()
    for _ in range(rounds):
        state, metrics = simulation.step(state)
        for _ in range(_GENERATOR_STEPS):
            # Classes come equally often, so the server needs no counts of them.
            draw = game.draw(rng.integers(game.num_classes, size=BATCH_SIZE), rng)
            generator, average = generator_step(generator, average, state.weights, draw, game.bounded)
        pairs.generator, pairs.round = generator.weights, state.round
        advance()
    return each(np.array, average), metrics
