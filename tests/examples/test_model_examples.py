import pytest

pytestmark = pytest.mark.slow


def test_the_lstm_beats_always_guessing_a_space(run_example):
    # About a sixth of the made-up letters are spaces.
    assert float(run_example("shakespeare_lstm.py", "--rounds", 8).split()[-1]) > 0.3


def test_the_cnn_learns_ten_classes(run_example):
    pytest.importorskip("torch")
    assert float(run_example("pytorch_cnn_by_writer.py", "--rounds", 8).split()[-1]) > 0.5


def test_one_augmenter_feeds_keras_from_several_threads(run_example):
    lines = run_example("fast_augmenter.py").splitlines()
    accuracy, threads = (float(line.split()[-1]) for line in lines[-2:])
    assert accuracy > 0.9 and threads > 1
