import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fedloom import FedloomError
from fedloom.augment import Augmenter, Flip, MixUp, Noise, Once, Oversample, Rotate, Saturation
from fedloom.augment.transforms import kernels

IMAGE = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)

WORKERS = """
import json, multiprocessing, zlib
import numpy as np
from fedloom.augment import Augmenter, Noise, Rotate

IMAGE = np.random.default_rng(0).random((9, 12, 3), np.float32)

class Images:
    def __init__(self):
        self.augment = Augmenter([Rotate(20), Noise(0.01)])
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return zlib.crc32(self.augment(IMAGE).tobytes())

if __name__ == "__main__":
    import torch
    images, draws = Images(), {}
    draws["parent"] = [images[0]]
    methods = [method for method in ("fork", "spawn") if method in multiprocessing.get_all_start_methods()]
    # A spawned worker has to import torch, so there is only one where forked ones can show the rest.
    for method, workers in zip(methods, (2, 1)):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(images, None, num_workers=workers, multiprocessing_context=method)
        draws[method] = [draw for epoch in range(2 if method == "fork" else 1) for draw in loader]
    with multiprocessing.Pool(2) as pool:
        draws["pool"] = pool.map(images.__getitem__, range(4), 1)
    print(json.dumps(draws))
"""


@pytest.mark.parametrize(
    ("shape", "layout", "width_axis"),
    [
        ((9, 12), None, 1),
        ((9, 12, 3), None, 1),
        ((5, 9, 12), None, 2),
        ((1, 9, 12), None, 2),
        ((2, 3, 9, 12), None, 3),
        ((3, 9, 12), "CHW", 2),
        ((3, 9, 12), "HW", 2),
        ((9, 12, 7), "HWC", 1),
        ((2, 784), "HW", 1),
    ],
)
def test_one_image_or_a_batch(shape, layout, width_axis):
    images = np.random.default_rng(0).random(shape)
    np.testing.assert_array_equal(Augmenter([Flip(p=1)], layout=layout)(images), np.flip(images, width_axis))


@pytest.mark.parametrize("shape", [(3, 28, 28), (3, 28, 3), (128, 784), (32, 3072), (3072,), (2, 3, 9, 3)])
def test_an_ambiguous_shape_is_refused(shape):
    with pytest.raises(FedloomError, match="layout="):
        Augmenter([Flip()])(np.zeros(shape))


def test_other_kinds_of_image():
    augment = Augmenter([Flip(p=1)])
    np.testing.assert_array_equal(augment(Image.fromarray(IMAGE)), IMAGE[:, ::-1])
    with pytest.raises(FedloomError, match="palette"):
        augment(Image.fromarray(IMAGE).convert("P"))
    with pytest.raises(FedloomError, match="one at a time"):
        augment([IMAGE, IMAGE[1:]])


@pytest.mark.slow
def test_a_tensor_comes_back_as_a_tensor():
    torch = pytest.importorskip("torch")
    image = torch.from_numpy(IMAGE).permute(2, 0, 1)
    assert torch.equal(Augmenter([Flip(p=1, layout="CHW")])(image), image.flip(-1))


def test_it_prints_its_steps():
    assert repr(Augmenter([Flip(), Noise(0.1)], 3)) == "<Augmenter of Flip, Noise, with seed 3>"


def test_labels_come_back_mixed():
    images, labels = Augmenter([MixUp(1.0)], num_classes=2)(
        np.arange(2.0).repeat(81).reshape(2, 9, 9, 1), [0, 1]
    )
    np.testing.assert_allclose(labels[:, 1], images.mean(axis=(1, 2, 3)), atol=1e-6)


@pytest.mark.parametrize("step", [Oversample(), Once(Flip())])
def test_steps_that_need_a_client_are_refused(step):
    with pytest.raises(FedloomError, match="apply"):
        Augmenter([step])


@pytest.mark.slow
def test_threads_share_out_the_draws_that_one_thread_would_get():
    def draws(seed, threads):
        augment = Augmenter([Rotate(20), Saturation(0.5, 1.5), Noise(0.02)], seed)
        with ThreadPoolExecutor(threads) as pool:
            return {image.tobytes() for image in pool.map(augment, [IMAGE] * 200)}

    alone = draws(0, 1)
    assert len(alone) == 200 and draws(0, 8) == alone and not draws(1, 1) & alone


def test_a_users_function_runs_in_one_thread_at_a_time_unless_it_opts_in():
    inside, meeting = threading.Lock(), threading.Barrier(2, timeout=30)

    def alone(batch, context):
        assert inside.acquire(blocking=False)
        time.sleep(0.002)
        inside.release()
        return batch

    def together(batch, context):
        meeting.wait()
        return batch

    for augment in Augmenter([alone]), Augmenter([together], thread_safe=True):
        with ThreadPoolExecutor(2) as pool:
            assert all((image == IMAGE).all() for image in pool.map(augment, [IMAGE] * 8))


@pytest.mark.slow
def test_a_stream_of_new_shapes_stops_compiling(monkeypatch):
    monkeypatch.setattr(kernels, "_SMALL_IMAGE", 0)
    augment = Augmenter([Saturation(0, 0)])
    kernels._compile.cache_clear()
    for size in range(5, 60):
        image = np.resize(IMAGE, (size, 7, 3))
        assert (augment(image) == image.max(axis=-1, keepdims=True)).all()
    assert kernels._compile.cache_info().misses == 4


@pytest.mark.slow
def test_workers_and_epochs_draw_apart_after_the_parent_has_used_jax(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "workers.py").write_text(WORKERS, encoding="utf-8")
    draws = json.loads(subprocess.check_output([sys.executable, tmp_path / "workers.py"], timeout=300))
    loaded = draws.get("fork", draws["spawn"])
    if "fork" in draws:
        assert loaded[0:4:2] == draws["spawn"][:2]  # The first worker's draws.
    everything = draws["parent"] + loaded + draws["pool"]
    assert len(set(everything)) == len(everything)
