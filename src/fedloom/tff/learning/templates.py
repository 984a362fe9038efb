"""The processes that the builders give, and what they return."""

from fedloom.tff.learning.process import (
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
    TrainingProcess,
)
from fedloom.tff.missing import explain_missing

__all__ = ["LearningAlgorithmState", "LearningProcess", "LearningProcessOutput", "TrainingProcess"]
__getattr__ = explain_missing(__name__)
