"""A trained model with what it needs on new rows: the column coding, the scaling and the classes' names."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.algorithms import fedavg
from fedloom.backend import is_keras
from fedloom.data.encodings import as_trained
from fedloom.data.examples import Array, Examples, as_examples, concatenate, count_rows, take
from fedloom.data.federation import Federation
from fedloom.data.standardize import Standardize
from fedloom.engines.layout import classes_last
from fedloom.engines.model import Model
from fedloom.errors import DataError, ModelError, SettingError, quoted
from fedloom.experiments.scored_file import check_destination, parts_to_score, write_scored
from fedloom.optim import SGD
from fedloom.readers.images import from_image_folder
from fedloom.readers.memory import from_clients
from fedloom.readers.table import from_table
from fedloom.runs.documents import read_json
from fedloom.runs.model_folder import ABOUT, KERAS, NEWEST, TORCH
from fedloom.simulation import Simulation
from fedloom.storage.versioned import damaged

_KEYS = {"input", "classes", "logits", "encoding", "scaling", "preprocess"}
_FIRST_ROWS, _MOST_ROWS, _MOST_VALUES = 8, 4096, 2**22


class Predictor:
    """The model that `fedloom export` or `Simulation.save_model` wrote to `folder`. No code is read from there.

    Args:
        net: For a torch model, or a Keras one with classes of your own, a built network to hold the weights.
        preprocess: The model's own `preprocess` function, if it had one other than `Standardize`.

    Attributes:
        net: The Keras or torch network.
        classes: The classes' names, or None if the model does not pick one class.
        threshold: The probability from which the second of two classes is predicted, if one was chosen.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        net: Any = None,
        preprocess: Callable[[Examples], Examples] | None = None,
    ) -> None:
        folder = Path(folder).expanduser()
        self._about = about = read_json(folder / ABOUT, "model", _KEYS, NEWEST)
        if about["preprocess"] and preprocess is None:
            raise SettingError(
                f"The model's rows go through {quoted(about['preprocess'])}. Pass it as preprocess=."
            )
        preprocess = Standardize.from_dict(about["scaling"]) if about["scaling"] else preprocess
        self.classes: list[str] | None = about["classes"]
        self.threshold: float | None = about.get("threshold")
        is_torch = (folder / TORCH).is_file()
        self.net = _torch_network(folder / TORCH, net) if is_torch else _keras_network(folder / KERAS, net)
        # Rows reach the network as they did in the run. The loss and the algorithm are never used.
        model = Model(
            self.net, "mse", inputs=about["input"], preprocess=preprocess, output=about.get("output")
        )
        if scale := about.get("target_scale"):
            model = replace(model, target=scale["column"], target_scale=Standardize.from_dict(scale))
        self._simulation = Simulation(model, None, fedavg(SGD(1.0)))

    def predict(self, rows: Any) -> Array:
        """Each row's class, by name; or the network's output, such as a quantity, if it does not pick a class.

        `rows` is what the model was trained from: a table or a folder of images, whose labels may be
        missing; images are read in the order of their names. It may also be an array or examples, already
        coded as numbers and not yet scaled. A mask or a sequence has a class at each position.
        """
        if self.classes is not None:
            return self._apply(self._names, rows)
        outputs = self._apply(np.asarray, rows)
        return outputs[:, 0] if outputs.shape[1:] == (1,) else outputs

    def probabilities(self, rows: Any) -> Array:
        """Each row's probability of each of `classes`, along the last axis; or of each of several labels."""
        if self.classes is None and not self._about.get("multi_label"):
            raise SettingError("This model does not pick one class, so it has no probabilities. Use predict.")
        return self._apply(self._probabilities, rows)

    def write(
        self, rows: Any, out: str | PathLike[str], keep: Sequence[str | int] | None = None, **reading: Any
    ) -> int:
        """Write a line for each row of a table or each image of a folder, in order, and say how many there are.

        Args:
            out: A .csv, .xlsx or .parquet file. It gets `prediction`, and a `probability_` for each class.
            keep: The table's columns to copy. By default, those that are no feature or label, such as its ids.
            reading: Arguments of `from_table`, such as `charset`.
        """
        path, parts = Path(out).expanduser(), []
        check_destination(path, rows, self._encoding())
        for examples, kept in parts_to_score(rows, self._encoding(), keep, reading):
            found = self._columns(examples) if count_rows(examples) else {}
            if twice := [name for name in found if name in kept]:
                raise SettingError(
                    f"The column {quoted(twice[0])} would be written twice. Keep only other columns."
                )
            parts += [kept | found] if found else []
        write_scored(path, columns := concatenate(parts))
        return count_rows(columns)

    def _columns(self, rows: Examples) -> dict[str, Array]:
        outputs, names = self._apply(np.asarray, rows), self._encoding().get("label")
        if outputs.ndim != 2 or outputs.dtype == object:
            raise SettingError(
                "This model predicts a mask or a sequence, which a table cannot hold. Use Predictor.predict."
            )
        if self.classes is not None:
            pairs = zip(self.classes, self._probabilities(outputs).T, strict=True)
            return {"prediction": self._names(outputs)} | {
                f"probability_{name}": each for name, each in pairs
            }
        is_named = isinstance(names, list) and len(names) == outputs.shape[1]
        endings = (
            [f"_{name}" for name in names or ()]
            if is_named
            else [f"_{n + 1}" for n in range(outputs.shape[1])]
        )
        found = {"prediction": outputs}
        if self._about.get("multi_label"):
            shares = self._probabilities(outputs)
            found = {"prediction": (shares > 0.5).astype(int), "probability": shares}
        return {
            what + ending * (len(endings) > 1): column
            for what, values in found.items()
            for ending, column in zip(endings, values.T, strict=True)
        }

    def _names(self, outputs: Array) -> Array:
        if self.threshold is not None:
            is_second = self._probabilities(outputs)[..., 1] >= self.threshold
            return np.asarray(np.array(self.classes, object)[is_second.astype(np.intp)])
        scores = outputs if outputs.shape[-1] > 1 else self._probabilities(outputs)
        return np.asarray(np.array(self.classes, object)[scores.argmax(-1)])

    def _probabilities(self, outputs: Array) -> Array:
        from scipy.special import expit, softmax

        if self._about["logits"] is None:
            raise SettingError(
                "The model's loss did not say whether its outputs are logits. Give the loss an attribute "
                "from_logits, True or False, and export it again."
            )
        outputs = outputs.astype(np.float64)
        if self.classes is None:
            return np.asarray(expit(outputs)) if self._about["logits"] else outputs
        if outputs.shape[-1] > 1:
            return np.asarray(softmax(outputs, -1)) if self._about["logits"] else outputs
        positive = expit(outputs) if self._about["logits"] else outputs
        return np.concatenate([1 - positive, positive], -1)

    def _apply(self, function: Callable[[Array], Array], source: Any) -> Array:
        """`function` of the outputs, with their classes last. Only a block of outputs is held at a time."""
        rows, state, parts = self._read(source), self._simulation.init(), list[Array]()
        axis = self._about.get("class_axis") if self.classes else None
        start, size = 0, _FIRST_ROWS
        while start < count_rows(rows):
            outputs = self._simulation.predict(state, take(rows, slice(start, start + size)))
            # The first class would otherwise win such a row.
            if broken := [number for number, row in enumerate(outputs, start) if np.isnan(row).any()]:
                raise DataError(
                    f"The model gives NaN for row {broken[0]}, counted from 0. Look at that row's values."
                )
            if outputs.dtype == object:  # Sequences of uneven length.
                parts.append(np.fromiter(map(function, outputs), object))
            else:
                parts.append(function(classes_last(outputs, axis)))
            start, size = start + size, max(1, min(_MOST_ROWS, _MOST_VALUES // max(1, outputs[0].size)))
        if not parts:
            raise DataError("There are no rows to predict.")
        return np.concatenate(parts)

    def _read(self, source: Any) -> Examples:
        encoding, like = self._about["encoding"], None
        if encoding is not None:
            like = Federation(from_clients({}).source, classes=encoding["classes"], encoding=encoding)
        if isinstance(source, np.ndarray) and isinstance(self._about["input"], str):
            return {self._about["input"]: source}
        if isinstance(source, Federation):
            return as_trained(source, like).pooled()
        if isinstance(source, Mapping):
            return as_examples(source, "rows")
        if self._encoding()["kind"] == "images":
            return from_image_folder(source, like=like).pooled()
        return from_table(source, label=None, like=like).pooled()

    def _encoding(self) -> dict[str, Any]:
        if self._about["encoding"] is None:
            raise DataError(
                "The model was not trained from a table or a folder of images as it was read. Give it an array, "
                "prepared as the training rows were, by any map() or windows() too."
            )
        return dict(self._about["encoding"])


def _torch_network(path: Path, net: Any) -> Any:
    if not hasattr(net, "load_state_dict"):
        raise SettingError(
            "This is a torch model, which is stored as weights. Build it, and pass it as net=, or on the "
            "command line as --net model.py:build."
        )
    import safetensors.torch

    try:
        net.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path) from error
    except RuntimeError as error:
        raise ModelError(
            f"net does not fit the weights in {quoted(path)}. Build it as it was trained. {error}"
        ) from error
    return net.eval()


def _keras_network(path: Path, net: Any) -> Any:
    if not path.is_file():
        raise DataError(f"{quoted(path.parent)} has neither {KERAS} nor {TORCH}. Export the model again.")
    if not zipfile.is_zipfile(path):
        raise damaged(path)
    if not (net is None or is_keras(net)):
        raise SettingError(f"{quoted(path)} is a Keras model. Leave out net=, or pass a Keras one.")
    import keras

    try:
        if net is None:
            return keras.saving.load_model(path, compile=False, safe_mode=True)
        net.load_weights(path)
    except (KeyError, zipfile.BadZipFile) as error:
        raise damaged(path) from error
    except (OSError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot load {quoted(path)}: {str(error).partition(chr(10))[0][:200]} "
            "If the network has code of your own, build it and pass it as net=."
        ) from error
    return net
