import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def accuracy(example, *arguments):
    output = subprocess.check_output([sys.executable, EXAMPLES / example, *arguments], text=True)
    return float(output.split()[-1])


def test_the_lstm_beats_always_guessing_a_space():
    # About a sixth of the made-up letters are spaces.
    assert accuracy("shakespeare_lstm.py", "--rounds", "8") > 0.3


def test_the_cnn_learns_ten_classes():
    pytest.importorskip("torch")
    assert accuracy("pytorch_cnn_by_writer.py", "--rounds", "8") > 0.5
