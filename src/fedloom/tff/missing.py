"""What to say about the parts of TFF that are not here."""

import re
from collections.abc import Callable
from typing import NoReturn

from fedloom.errors import FedloomError

_ADVICE = {
    r"jax.*": "A function under tff.tensorflow.computation is plain Python, and may call JAX on NumPy arrays.",
    r".*(context|executor).*|.*ExecutionContext": "There is no execution context to choose. Delete the line.",
    r".*with a query|build_dp_.*|tree_.*": (
        "Use DifferentiallyPrivateFactory.gaussian_fixed, gaussian_adaptive or tree_aggregation, and "
        "PrivateQuantileEstimationProcess.no_noise."
    ),
    r".*with an encoder|build_encoded.*|.*Transform.*|entropy_.*": (
        "Use EncodedSumFactory.quantize_above_threshold, or tff.learning.compression_aggregator()."
    ),
    r"Stateful\w+Fn|\w+Factory.*|\w+_factory.*|ddp_secure_aggregator|add_debug.*|federated_sample": (
        "Write it as a subclass of tff.aggregators.WeightedAggregationFactory, or use one of fedloom.aggregate."
    ),
    r"save|load": "Use process.save_state(state, path) and process.load_state(path).",
    r"CSV.*|.*MetricsManager|TensorBoardManager|run_simulation.*|programs": (
        "Use tff.simulation.run_training_process, with a MemoryReleaseManager or a TensorBoardReleaseManager."
    ),
    r"[gs]et_hparams": "For a rate that varies by round, pass a function of the round as an optimizer's learning_rate.",
    r".*mime_lite.*": "Use fedloom.algorithms.mimelite in a fedloom.Simulation.",
    r".*[Rr]econ.*": "Keep those layers on the clients, with fedloom.algorithms.personalize.",
    r"baselines|models": "Write the Keras model and its preprocessing, and wrap it with from_keras_model.",
    r"build_model_delta_optimizer_process|ClientDeltaFn|ClientOutput|ClientFedAvg": (
        "Write a ClientWorkProcess, and give it to tff.learning.templates.compose_learning_process."
    ),
    r"celeba|stackoverflow|gldv2|inaturalist|flair": (
        "It has no downloader here. Open its SQLite file with "
        "tff.simulation.datasets.ClientData.from_federation(fedloom.load(path, split))."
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
