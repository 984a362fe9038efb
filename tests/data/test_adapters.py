import numpy as np
import pytest
from PIL import Image

import fedloom as fl

X = np.arange(10, dtype=np.float32).reshape(5, 2)
Y = np.array([0, 1, 2, 1, 0], np.int32)


def assert_whole(clients):
    rows = clients.pooled()
    np.testing.assert_array_equal(rows["x"], X, strict=True)
    np.testing.assert_array_equal(rows["y"], Y, strict=True)


def test_a_generator_that_fills_one_buffer():
    def rows():
        buffer = np.zeros(2, np.float32)
        for x, y in zip(X, Y, strict=True):
            buffer[:] = x
            yield buffer, y

    assert_whole(fl.from_dataset(rows(), fl.partition.Contiguous(2)))


def test_text_labels_and_uneven_rows_agree_across_clients():
    north = [{"tokens": [1], "text": "a", "mood": "sad"}, {"tokens": [2, 3], "text": "b", "mood": "sad"}]
    south = [{"tokens": [4, 5], "text": "c", "mood": "glad"}]
    clients = fl.from_dataset({"north": north, "south": south, "west": []}, x="tokens", y="mood")
    rows = clients.pooled()
    assert [row.tolist() for row in rows["x"]] == [[1], [2, 3], [4, 5]]
    assert (rows["y"].tolist(), rows["text"].tolist()) == ([1, 1, 0], ["a", "b", "c"])
    assert (clients.classes, clients.sizes()["west"]) == (("glad", "sad"), 0)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "no examples"),
        ([{"x": 1}, {"z": 1}], "element 1 has the columns"),
        ([{"x": 1}, {"x": None}], "missing in row 1"),
        ([{"x": object()}], "not numbers, text or bytes"),
        ("data.csv", "from_table"),
        ((X, Y), "from_arrays"),
        ({"x": X, "y": Y}, "from_arrays"),
        (map(lambda row: 1 / row, [1, 0]), "ZeroDivisionError"),  # noqa: C417
    ],
)
def test_bad_datasets(dataset, message):
    with pytest.raises(fl.FedloomError, match=message):
        fl.from_dataset(dataset)


@pytest.mark.slow
def test_torch():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    assert_whole(fl.from_dataset(dataset))
    assert_whole(fl.from_dataset(torch.utils.data.DataLoader(dataset, batch_size=2)))
    halves = {"a": torch.utils.data.Subset(dataset, [0, 1]), "b": torch.utils.data.Subset(dataset, [2, 3, 4])}
    assert_whole(fl.from_dataset(halves))


@pytest.mark.slow
def test_tf_data():
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    assert_whole(fl.from_dataset(dataset))
    assert_whole(fl.from_dataset(dataset.batch(2).prefetch(1), batched=True))
    assert list(fl.from_dataset(dataset.map(lambda x, y: ({"a": x, "b": x}, y)))["all"]) == [
        "x/a",
        "x/b",
        "y",
    ]
    words = tf.data.Dataset.from_tensor_slices({"word": [b"a\0", b"bc"]})
    assert fl.from_dataset(words)["all"]["word"].tolist() == [b"a\0", b"bc"]
    for batches in (dataset.batch(2), dataset.batch(2, drop_remainder=True)):
        with pytest.raises(fl.FedloomError, match="batched=True"):
            fl.from_dataset(batches)
    with pytest.raises(fl.FedloomError, match="never ends"):
        fl.from_dataset(dataset.repeat())


@pytest.mark.slow
def test_hugging_face(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    datasets = pytest.importorskip("datasets")
    columns = {
        "image": [Image.new("RGB", (3, 2), (value, 0, 0)) for value in (5, 6, 7)],
        "label": [1, 0, 1],
        "writer": ["007", "7", "007"],
        "weight": [0.1, 0.2, 0.3],
        "tokens": [[1], [2, 3], []],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["z", "a"]))
    clients = fl.from_dataset(
        dataset.select([2, 1, 0]), fl.partition.ByColumn("writer"), x="image", y="label"
    )
    rows = clients["007"]
    assert (clients.classes, rows["x"].shape, rows["x"].dtype) == (("z", "a"), (2, 2, 3, 3), np.uint8)
    assert (rows["x"][:, 0, 0, 0].tolist(), rows["weight"].tolist()) == ([7, 5], [0.3, 0.1])
    assert [row.tolist() for row in rows["tokens"]] == [[], [1]]
    streamed = fl.from_dataset(dataset.to_iterable_dataset(), x="image", y="label")
    assert (streamed["all"]["y"].tolist(), streamed.classes) == ([1, 0, 1], ("z", "a"))
    with pytest.raises(fl.FedloomError, match="Choose one"):
        fl.from_dataset(datasets.DatasetDict(train=dataset))
