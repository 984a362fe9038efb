"""The manual's table of calls that Keras 3 broke: each on the left fails, and each on the right works."""

import re
import warnings
from pathlib import Path

import pytest
import tensorflow as tf

from tests.tff.on_tensorflow.small import net

PAGE = (Path(__file__).parents[3] / "docs" / "tff.md").read_text("utf-8")
TABLE = PAGE.partition("| Was | Write |\n|---|---|\n")[2].partition("\n\n")[0]
ROWS = [[re.findall(r"`([^`]+\))`", cell) for cell in row.split("|")[1:3]] for row in TABLE.split("\n")]


@pytest.mark.parametrize(("old", "new"), ROWS)
def test_a_replacement_is_needed_and_works(old, new, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"tf": tf, "model": net(), "metric": tf.keras.metrics.Mean(), "inputs": tf.keras.Input((3, 1))}
    assert old and new
    for call in old:
        # TensorFlow Addons does not install beside Keras 3, so there is no `tfa`.
        errors = (
            NameError if call.startswith("tfa.") else (ValueError, AttributeError, ImportError, UserWarning)
        )
        with warnings.catch_warnings(action="error"), pytest.raises(errors):
            eval(call, names)
    for call in new:
        eval(call, names)
