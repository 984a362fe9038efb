"""Encodings and statistics, kept as JSON beside a model, read new rows without the training data."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import fedloom as fl
from fedloom.data.encodings import check_read_alike

# Every later release has to read this file. Never write it again.
KEPT = json.loads((Path(__file__).parent / "fixtures" / "kept-v1.json").read_text("utf-8"))
TABLE = pa.table({"age": [10, 30], "colour": ["red", "blue"], "sick": ["yes", "no"]})


@pytest.fixture
def pictures(tmp_path):
    for name in "cat", "dog":
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8), (1, 2, 3)).save(tmp_path / name / "0.png")
    return tmp_path


def test_the_first_version_still_reads_new_rows(pictures):
    rows = pa.table({"colour": ["red", "blue"], "age": [40, None], "sick": ["yes", "yes"]})
    new = fl.Standardize.from_dict(KEPT["scale"])(fl.from_table(rows, like=KEPT["table"]).pooled())
    assert (new["x"].tolist(), new["y"].tolist()) == ([[2, -1, 1], [0, 1, -1]], [1, 1])
    images = fl.from_image_folder(pictures / "dog", like=KEPT["images"])
    np.testing.assert_array_equal(images["all"]["x"], np.tile(np.uint8([1, 2, 3]), (1, 2, 4, 1)), strict=True)
    assert images.classes == ("cat", "dog")


def test_what_is_written_today_is_the_first_version(pictures):
    train = fl.from_table(TABLE, label="sick", fill=float("nan"))
    images = fl.from_image_folder(pictures, size=(2, 4))
    assert {
        "table": train.encoding,
        "images": images.encoding,
        "scale": fl.Standardize.fit(train).to_dict(),
    } == KEPT


@pytest.mark.parametrize(("version", "message"), [(3, "newer fedloom"), ("1", "damaged")])
def test_another_version_is_refused(pictures, version, message):
    for name, read in {
        "table": lambda values: fl.from_table(TABLE, like=values),
        "images": lambda values: fl.from_image_folder(pictures, like=values),
        "scale": fl.Standardize.from_dict,
    }.items():
        with pytest.raises(fl.FedloomError, match=message):
            read(KEPT[name] | {"version": version})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ("saved", "fl.load first"),
        (KEPT, "that from_table made"),
        (KEPT["images"], "that from_table made"),
        ({"kind": "table", "label": "sick"}, 'has no "classes"'),
    ],
)
def test_what_is_no_encoding_is_refused(like, message):
    with pytest.raises(fl.FedloomError, match=message):
        fl.from_table(TABLE, like=like)


def test_data_that_was_read_by_itself_passes_where_its_numbers_mean_the_same():
    train = fl.from_table(TABLE, label="sick")
    check_read_alike(fl.from_table(TABLE.rename_columns(["Age", "Colour", "y"]), label="y"), train)
    check_read_alike(fl.from_clients({}, classes=["no"]), train)
    check_read_alike(fl.from_clients({}, classes=["N", "Y"]), train)


@pytest.mark.slow
def test_a_simulation_refuses_data_whose_numbers_mean_something_else():
    import keras

    net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "sigmoid")])
    train = fl.from_table(TABLE, label="sick")
    sim = fl.Simulation(fl.Model(net, "binary_crossentropy"), train, fl.algorithms.fedavg(fl.optim.SGD(1)))
    state = sim.init()
    for changed, message in [
        (TABLE.set_column(2, "sick", [["yes", "yes"]]), 'class 0 is "yes", .* it is "no"'),
        (TABLE.set_column(1, "colour", [["red", "green"]]), 'column 1 is "colour=green"'),
        (TABLE.select([1, 0, 2]), 'column 0 is "colour=blue", .* it is "age"'),
    ]:
        for use in sim.evaluate, sim.evaluate_clients, sim.predict:
            with pytest.raises(fl.FedloomError, match=f"{message}.*like="):
                use(state, fl.from_table(changed, label="sick"))
