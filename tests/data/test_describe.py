import io
import subprocess
import sys

import numpy as np
import pytest

import fedloom as fl
from fedloom.errors import DataError


@pytest.fixture
def clients():
    return fl.from_clients(
        {
            "$a^$": {"y": [1, 1, 1, 0, 2], "synthetic": [False] * 4 + [True]},
            "none": {},
            "b": {"y": [0, 0], "synthetic": [False, False]},
        },
        classes=["cat", "$\\bad$", "new\nline"],
    )


def test_real_rows_are_counted(clients):
    found = clients.describe()
    assert (found.clients, found.rows, found.synthetic_rows) == (3, 6, 1)
    assert found.sizes == {"$a^$": 4, "none": 0, "b": 2}
    assert found.label_counts == {0: 3, 1: 3, 2: 0}
    assert found.counts.tolist() == [[1, 3, 0], [0, 0, 0], [2, 0, 0]]
    # The pooled mix is a half each. Four rows are at a distance of 1/4 from it, and two at 1/2.
    assert found.skew == pytest.approx((4 / 4 + 2 / 2) / 6)


def test_it_prints_as_a_summary(clients):
    lines = [" ".join(line.split()) for line in str(clients.describe()).splitlines()]
    assert "rows a client min 0, median 2, mean 2.0, max 4; 1 empty" in lines
    assert lines[-3:] == ["cat 3 50.00% 2", "$\\bad$ 3 50.00% 1", '"new\\nline" 0 0.00% 0']


def test_skew_at_its_ends():
    data = {"y": np.tile(np.arange(5), 20)}
    assert fl.from_arrays(data, fl.partition.Contiguous(4)).describe().skew == 0
    assert fl.from_arrays(data, fl.partition.ByColumn("y")).describe().skew == pytest.approx(1 - 1 / 5)


def test_measurements_are_not_taken_for_classes():
    clients = fl.from_arrays(
        {"y": np.linspace(0, 1, 300), "site": ["b", "a", "b"] * 100}, fl.partition.IID(30)
    )
    assert clients.describe().skew is None and clients.describe().rows == 300
    assert len(clients.plot().axes) == 1
    assert clients.describe("site").label_counts == {"a": 100, "b": 200}
    for label, message in ("y", "measurements"), ("Site", 'no column "Site"'):
        with pytest.raises(DataError, match=message):
            clients.describe(label)


@pytest.mark.slow
def test_the_plot_shows_sizes_and_shares_under_the_users_own_names(clients):
    figure = clients.plot()
    figure.savefig(io.BytesIO())  # As mathtext, these names would not parse.
    sizes, mixes = figure.axes[:2]
    assert [bar.get_height() for bar in sizes.patches] == [4, 0, 2]
    assert mixes.images[0].get_array().filled(0).tolist() == [[0.25, 0, 1], [0.75, 0, 0], [0, 0, 0]]
    assert [label.get_text() for label in mixes.get_xticklabels()] == list(clients)


@pytest.mark.slow
def test_thousands_of_clients_and_classes_stay_readable():
    clients = fl.from_arrays({"y": np.arange(6000) % 300}, fl.partition.Classes(3000, 1))
    mixes = clients.plot().axes[1]
    shares = mixes.images[0].get_array()
    assert shares.shape == (100, 400) and set(shares.compressed()) == {1}
    assert len(mixes.get_yticklabels()) <= 40 and "100 largest of 300" in mixes.get_ylabel()
    assert len(str(clients.describe()).splitlines()) < 30


@pytest.mark.slow
def test_a_notebook_can_show_the_plot_without_pyplot():
    code = (
        "import fedloom as fl, sys\n"
        "assert fl.from_clients({'a': {'y': [0]}}).plot()._repr_png_()[1:4] == b'PNG'\n"
        "print('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"
