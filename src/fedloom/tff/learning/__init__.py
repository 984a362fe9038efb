"""Training and evaluation, in the last spelling that TFF had and in the older ones."""

from fedloom.tff.learning import algorithms, models, optimizers, templates
from fedloom.tff.learning.aggregators import compression_aggregator, dp_aggregator, robust_aggregator
from fedloom.tff.learning.algorithms import ClientWeighting, LoopImplementation
from fedloom.tff.learning.models import ModelWeights, from_keras_model
from fedloom.tff.learning.models import VariableModel as Model
from fedloom.tff.learning.older import (
    build_federated_averaging_process,
    build_federated_evaluation,
    state_with_new_model_weights,
)
from fedloom.tff.missing import explain_missing

__all__ = [
    "ClientWeighting",
    "LoopImplementation",
    "Model",
    "ModelWeights",
    "algorithms",
    "build_federated_averaging_process",
    "build_federated_evaluation",
    "compression_aggregator",
    "dp_aggregator",
    "from_keras_model",
    "models",
    "optimizers",
    "robust_aggregator",
    "state_with_new_model_weights",
    "templates",
]
__getattr__ = explain_missing(__name__)
