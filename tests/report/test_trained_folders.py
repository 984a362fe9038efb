"""Reports of folders that training really wrote."""

import numpy as np
import pytest

import fedloom as fl
from fedloom.augment import Flip, Share
from fedloom.experiments import AutoModel, Experiment, Linear, Study, Task
from fedloom.report.curves import curves
from fedloom.report.subject import read_subject

pytestmark = pytest.mark.slow

ODD = ["<b>$x^$</b>", '_"&amp; {{ 7*7 }}', "\u732b\u202e\x00"]
FEDAVG = fl.algorithms.fedavg(fl.optim.SGD(0.1))


def _images(count, seed):
    rng = np.random.default_rng(seed)
    return {"x": rng.random((count, 8, 8), np.float32), "y": np.arange(count) % 3}


def _fail(state, metrics):
    raise ValueError("<img src=x>")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    clients = fl.from_clients({name: _images(6, n) for n, name in enumerate(ODD)}, classes=ODD)
    base = Experiment(
        clients, AutoModel(Linear()), FEDAVG, 2, test=_images(30, 9), training={"batch_size": 3}
    )
    arms = {
        ODD[0]: {},
        ODD[1]: {"augment": [Flip(), Share(_images(9, 8), count=3)]},
        "broken": {"callbacks": [_fail]},
    }
    return Study.vary(base, arms, seeds=2).run(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="module")
def page(study, page_of):
    return page_of(study.folder)


def _simulation():
    clients = fl.from_clients({name: _images(6, n) for n, name in enumerate("abc")})
    model = AutoModel(Linear(), metrics=["accuracy", "confusion_matrix"])(Task(clients))
    return fl.Simulation(model, clients, FEDAVG, batch_size=3)


def test_the_page_has_every_section_and_needs_nothing_else(page):
    assert page.titles[-9:] == [
        "Arms against the baseline",
        "Learning curves",
        "What the clients hold",
        "Results client by client",
        "Confusion between classes",
        "Precision, recall and calibration",
        "Augmented samples",
        "Costs",
        "Settings",
    ]
    links = [each[key] for _, each in page.elements for key in ("src", "href") if key in each]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert {"script", "b"}.isdisjoint(tag for tag, _ in page.elements)


def test_names_and_errors_stay_text(page):
    assert all(name in page.headline for name in ODD[:2])
    assert '"broken" has no result' in page.headline
    assert sum(note.endswith("<img src=x>") for note in page.notes) == 2
    for figure in "curves", "clients", "client-results", "confusion", "samples":
        assert ODD[0] in page.drawn(figure)
    for figure in "gain", "curves", "clients", "client-results", "confusion", "samples":
        assert any(text and ODD[1].startswith(text) and len(text) > 9 for text in page.drawn(figure))
    assert '"\u732b\\u202e\\u0000"' in page.drawn("confusion")


def test_a_clients_id_stays_text_in_its_experiments_page(study, page_of):
    page = page_of(study.folder / study.runs[0].folder)
    assert {ODD[0], ODD[1], "\u732b\\u202e\\x00"} <= {row[0] for row in page.rows}
    assert "Augmented samples" not in page.titles


def test_a_curve_is_the_mean_of_the_seeds_inside_their_range(study):
    figure = curves(read_subject(study.folder)).pictures[1].figure
    seeds = study.outcomes["all", ODD[0]].values()
    losses = np.array([[each["test_loss"] for each in seed.training().history()] for seed in seeds])
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xydata(), np.c_[[1, 2], losses.mean(axis=0)])
    assert set(figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == set(losses.ravel())


def test_costs_are_counted(page):
    # 2 rounds of 3 clients with 2 batches of 3 rows; 64 * 3 + 3 weights of 4 bytes, sent 6 times each way.
    assert list(page.table("Local steps").values())[1:] == ["2", "6", "12", "36", "0", "4.7 kB", "4.7 kB"]


def test_frozen_weights_are_not_counted_as_uploads_and_nan_outputs_as_no_matrix(tmp_path, page_of):
    from keras import Input, Sequential, layers

    net = Sequential(
        [Input((8, 8)), layers.Flatten(), layers.Dense(9, trainable=False), layers.Dense(3, "softmax")]
    )
    model = fl.Model(net, "sparse_categorical_crossentropy", ["confusion_matrix"])
    net.layers[1].kernel.assign(np.ones((64, 9), np.float32))
    test = _images(6, 1) | {"x": np.full((6, 8, 8), 3e38, np.float32)}  # Their sum overflows.
    fl.Simulation(model, fl.from_clients({"a": _images(6, 0)}), FEDAVG).run(1, test=test, out=tmp_path)
    page = page_of(tmp_path)
    assert page.table("Local steps")["Uploaded"] == f"{4 * (9 * 3 + 3)} bytes"
    assert "Confusion between classes" not in page.titles


def test_a_bare_run_shows_its_privacy_and_goes_on_afterwards(tmp_path, page_of):
    pytest.importorskip("dp_accounting")
    clients = fl.from_clients({str(n): _images(6, n) for n in range(4)})
    model = AutoModel(Linear(), metrics=[])(Task(clients))
    privacy = fl.aggregate.DifferentialPrivacy(1.0, noise_multiplier=1.0, delta=1e-3)
    algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=privacy, weighting="uniform")
    simulation = fl.Simulation(model, clients, algorithm)
    last = simulation.run(2, out=tmp_path).history[-1]

    page = page_of(tmp_path)
    assert page.headline == f"After 2 rounds, training loss is {last['loss']:.4g}."
    assert "not from held-out data" in page.notes[0]
    assert float(page.table("Epsilon")["Epsilon"]) == pytest.approx(last["epsilon"], rel=1e-3)
    assert simulation.run(3, out=tmp_path).state.round == 3


def test_privacy_hides_the_targets_statistics_and_the_ids_in_a_clock(tmp_path, page_of):
    pytest.importorskip("dp_accounting")
    rows = {"x": np.ones((2, 3), np.float32), "y": np.array([4000.0, 4642.0])}  # Their mean is 4321.
    clients = fl.from_clients({"ward-a": rows, "ward-b": rows})
    model = fl.Model(lambda: Linear()((3,), 1), "mse", target_scale=fl.Standardize.fit(clients, "y"))
    clock = fl.Clock(dict.fromkeys(clients, 5.0), fl.conditions.LogNormal(7.0))
    for name, aggregator in ("open", None), ("private", fl.aggregate.DifferentialPrivacy(1.0, 1.0)):
        algorithm = fl.algorithms.fedavg(fl.optim.SGD(0.1), aggregator=aggregator, weighting="uniform")
        fl.Simulation(model, clients, algorithm, clock=clock).run(0, out=tmp_path / name)
        shown = str(page_of(tmp_path / name).rows)
        assert ("mean=[4321.0]" in shown, "ward-a" in shown) == (name == "open",) * 2
        assert "bandwidth=LogNormal(median=7.0)" in shown


def test_an_unfinished_run_is_shown_as_far_as_it_got(tmp_path, page_of):
    test, history = _images(30, 9), []

    def stop(state, metrics):
        history.append(metrics)
        if state.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _simulation().run(9, test=test, evaluate_every=2, out=tmp_path, callbacks=[stop])
    page = page_of(tmp_path)
    assert page.headline == f"After 2 rounds, test accuracy is {history[1]['test_accuracy']:.2%}."
    assert "has not finished" in page.notes[0]
    assert page.titles[1:] == [
        "Latest metrics",
        "Learning curves",
        "Confusion between classes",
        "Costs",
        "Settings",
    ]


def test_settings_are_listed_by_the_arm_that_has_them(page):
    assert ["batch_size", "3"] in page.rows
    assert ["augment", ODD[0], "the default"] in page.rows
    assert any(
        row[1] == ODD[1] and row[2].startswith("[Flip(), Share(pool={x=<float32 [9, 8, 8] #")
        for row in page.rows
    )
