import random

import numpy as np
import pytest

import fedloom as fl
from fedloom.augment import Albumentations, EachExample, KerasLayer, Torchvision, apply

IMAGES = np.random.default_rng(0).integers(256, size=(16, 6, 8, 3), dtype=np.uint8)


def run(step, images=IMAGES, seed=0, **columns):
    clients = fl.from_clients({"a": {"x": images, "y": np.arange(16) % 2} | columns})
    return apply(clients, [step], seed)["a"]


def assert_mirrors_some_by_the_seed(step, images=IMAGES, width_axis=2):
    result = run(step, images)["x"]
    axes = tuple(range(1, images.ndim))
    mirrored = (result == np.flip(images, width_axis)).all(axes)
    assert result.dtype == images.dtype
    assert 0 < mirrored.sum() < 16 and (mirrored ^ (result == images).all(axes)).all()
    assert (run(step, images)["x"] == result).all() and (run(step, images, seed=1)["x"] != result).any()


def test_a_function_of_one_example():
    def mirror(example, context):
        return example | {"x": example["x"][:, :: context.rng.choice([-1, 1])]}

    assert_mirrors_some_by_the_seed(EachExample(mirror))


@pytest.mark.slow
def test_a_keras_layer_trains_by_the_runs_seed_and_keeps_its_own():
    import keras

    layer = keras.layers.RandomFlip("horizontal", seed=5)
    assert_mirrors_some_by_the_seed(layer)
    assert_mirrors_some_by_the_seed(KerasLayer(keras.Sequential([layer])), IMAGES[..., 0])
    assert layer.generator.state.numpy().tolist() == [5, 0]


@pytest.mark.slow
def test_a_keras_resize_or_rescale_points_to_preprocess():
    import keras

    for layer in keras.layers.Resizing(4, 4), keras.layers.Rescaling(1 / 255):
        with pytest.raises(fl.FedloomError, match="preprocess"):
            run(layer)


@pytest.mark.slow
def test_a_keras_layer_without_a_seed_of_its_own_follows_the_run_too():
    import keras

    def mirror(images):
        return keras.ops.where(keras.random.uniform((16, 1, 1, 1)) < 0.5, keras.ops.flip(images, 2), images)

    layer = keras.layers.Lambda(mirror, output_shape=(6, 8, 3))
    keras.utils.set_random_seed(0)
    expected = keras.random.uniform(())
    keras.utils.set_random_seed(0)
    assert_mirrors_some_by_the_seed(layer)
    assert keras.random.uniform(()) == expected


@pytest.mark.slow
def test_keras_layers_that_would_be_wrong_in_silence():
    import keras

    with pytest.raises(fl.FedloomError, match=r"fl\.augment\.MixUp"):
        run(keras.layers.Pipeline([keras.layers.MixUp()]))
    with pytest.raises(fl.FedloomError, match=r"RandomBrightness.*value_range"):
        run(keras.layers.RandomBrightness(0.2), IMAGES / 255)


@pytest.mark.slow
def test_keras_is_refused_where_it_could_hang(monkeypatch):
    import keras

    monkeypatch.setattr("fedloom.processes._IMPORTED_BY", -1)
    with pytest.raises(fl.FedloomError, match="spawn"):
        run(keras.layers.RandomFlip())


@pytest.mark.slow
def test_torch_code_follows_the_seed_and_leaves_the_global_generators():
    torch = pytest.importorskip("torch")

    class Mirror(torch.nn.Module):
        def forward(self, image):
            assert image.shape[1:] == (6, 8)
            draws = (
                torch.rand(1) + torch.empty(1).uniform_() + torch.rand_like(torch.ones(1)) + random.random()
            )
            return image.flip(-1) if draws < 2 else image

    before = torch.get_rng_state(), random.getstate()
    assert_mirrors_some_by_the_seed(Mirror())
    assert_mirrors_some_by_the_seed(Torchvision(Mirror()), IMAGES[..., 0])
    assert_mirrors_some_by_the_seed(Mirror(), IMAGES.transpose(0, 3, 1, 2), width_axis=3)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.slow
def test_torchvision():
    torch = pytest.importorskip("torch")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision import transforms as v1

    before = torch.get_rng_state()
    for api in v1, v2:
        assert_mirrors_some_by_the_seed(api.Compose([api.RandomHorizontalFlip()]))
        steps = [api.RandAugment(), api.ColorJitter(0.3, 0.3), api.RandomErasing(), api.RandomCrop((6, 8), 2)]
        mixed = api.Compose([api.RandomOrder(steps), api.RandomChoice(steps)])
        assert (run(mixed)["x"] == run(mixed)["x"]).all()
        with pytest.raises(fl.FedloomError, match="preprocess"):
            run(api.Resize((4, 4)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")
    pipeline, twin = (library.Compose([library.HorizontalFlip()], seed=3) for _ in range(2))
    assert_mirrors_some_by_the_seed(pipeline)
    assert_mirrors_some_by_the_seed(library.HorizontalFlip(), IMAGES[..., 0])
    assert all((pipeline(image=image)["image"] == twin(image=image)["image"]).all() for image in IMAGES)
    mixed = library.Compose(
        [library.OneOf([library.GaussNoise(), library.Rotate()]), library.CoarseDropout()]
    )
    assert (run(mixed)["x"] == run(mixed)["x"]).all()
    with pytest.raises(fl.FedloomError, match="preprocess"):
        run(library.Normalize())


def test_a_mask_moves_with_its_image():
    class Mirror:
        """As much of an Albumentations pipeline as the wrapper uses."""

        random_generator = py_random = None

        def set_random_state(self, random_generator, py_random):
            self.random_generator, self.py_random = random_generator, py_random

        def __call__(self, **arrays):
            step = self.py_random.choice([-1, 1])
            return {name: array[:, ::step] for name, array in arrays.items()}

    step = Albumentations(Mirror(), mask="mask")
    rows = run(step, mask=IMAGES[..., 0])
    assert (rows["mask"] == rows["x"][..., 0]).all() and (rows["x"] != IMAGES).any()
    assert step.pipeline.py_random is None


@pytest.mark.slow
def test_torchvisions_fixed_steps_and_preprocess_are_not_confused():
    torch = pytest.importorskip("torch")
    normalize = type("Normalize", (torch.nn.Module,), {"__module__": "torchvision.transforms"})()
    pipeline = torch.nn.Module()
    pipeline.transforms = [normalize]
    with pytest.raises(fl.FedloomError, match=r"Take Normalize out.*preprocess"):
        run(pipeline)
    with pytest.raises(fl.FedloomError, match="torchvision does not change"):
        fl.Model(torch.nn.Linear(1, 1), "mse", preprocess=normalize)
