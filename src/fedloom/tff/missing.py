"""What to say about the parts of TFF that are not here."""

import re
from collections.abc import Callable
from typing import NoReturn

from fedloom.errors import FedloomError

_CORE = (
    "fedloom has no Federated Core: a round is plain Python. For FedAvg and its relatives use "
    "tff.learning.algorithms; for an algorithm of your own, subclass fedloom.algorithms.ClientRule and ServerRule."
)
_ADVICE = {
    r"federated_.*|.*(tf|jax)_computation|sequence_.*|tensorflow|jax|templates|types|to_type|type_at_.*"
    r"|\w+Type|SERVER|CLIENTS|Computation|Value": _CORE,
    r"backends|framework": "There is no execution context to choose. Delete the line.",
    r"aggregators|.*secure_aggregator|add_debug.*": (
        "Pass tff.learning.robust_aggregator(), dp_aggregator(...), compression_aggregator(), or one from "
        "fedloom.aggregate, as model_aggregator."
    ),
    r"program|FileCheckpointManager": "Use process.save_state(state, path) and process.load_state(path).",
    r"run_training_process|run_simulation": "Call process.next(state, datasets) in a loop.",
    r".*dataset_computation.*": "Pass [data.create_tf_dataset_for_client(i) for i in ids] to process.next.",
    r"structure|utils": "A state is a named tuple: use state._replace(...), or process.set_model_weights.",
    r"[gs]et_hparams|schedule_learning_rate": (
        "For a rate that varies by round, pass a function of the round as an optimizer's learning_rate."
    ),
    r"celeba|stackoverflow|gldv2|inaturalist|flair": (
        "It has no downloader here. Open its SQLite file with "
        "tff.simulation.datasets.ClientData.from_federation(fedloom.load(path, split))."
    ),
    r"metrics": "Use keras.metrics. Every result has num_examples and num_batches already.",
    r".*[Ff]unctional.*|from_compiled_keras_model|BatchOutput|VariableModel.*": (
        "Wrap a Keras model, which may be subclassed or compiled, with tff.learning.models.from_keras_model."
    ),
    r"build_personalization_eval.*": "Use fedloom.Simulation.evaluate(state, test, fine_tune=train).",
}
_OTHERWISE = "The table in docs/tff.md lists what is covered, and the way to do the rest."


class NotOfferedError(FedloomError, AttributeError):
    """A name of TFF's that fedloom.tff does not have."""


def not_offered(owner: str, name: str) -> NotOfferedError:
    advice = next((text for pattern, text in _ADVICE.items() if re.fullmatch(pattern, name)), _OTHERWISE)
    return NotOfferedError(f"{owner}.{name} is not offered by fedloom.tff. {advice}")


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def missing(name: str) -> NoReturn:
        raise not_offered(module.removeprefix("fedloom."), name)

    return missing
