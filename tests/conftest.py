import gc
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

# This import also chooses Keras's back end, before any test imports Keras.
from fedloom.caches import offer_jax_a_cache


def pytest_configure(config):
    """One cache of downloads and compiled programs for the whole run, which is never the user's.

    Workers and subprocesses inherit it, those that run pytest too.
    """
    os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
    # Two workers share the cores, so an idle thread must sleep. And even quick programs are worth keeping here.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    if "FEDLOOM_TEST_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="fedloom-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["FEDLOOM_TEST_CACHE"] = os.environ["FEDLOOM_CACHE"] = folder.name
        offer_jax_a_cache()


def pytest_collection_modifyitems(items):
    """The files with the largest share of slow tests go first, so that the workers finish together."""
    is_slow = defaultdict(list)
    for item in items:
        is_slow[item.path].append(item.get_closest_marker("slow") is not None)
    share = {path: sum(flags) / len(flags) for path, flags in is_slow.items()}
    items.sort(key=lambda item: -share[item.path])


def pytest_collection_finish():
    # The frameworks are a million objects, which every full collection would otherwise walk again.
    gc.freeze()


@pytest.fixture(scope="session")
def torchvision():
    """The real library. Its transforms and data sets are Python, and need none of its compiled operators."""
    import torch._dynamo  # torchvision imports it too, and its registrations have to be real.

    # Those do not load beside a CPU build of torch, and the import then fails on describing two of them.
    with mock.patch.object(torch.library, "register_fake", lambda *_, **__: lambda function: function):
        import torchvision.transforms.v2

    return torchvision


@pytest.fixture(scope="session")
def hugging_face(torchvision):
    """`transformers` and `peft`. They import torchvision wherever that is installed."""
    import peft
    import transformers

    return transformers, peft


@pytest.fixture(scope="session")
def real_data():
    """The folder of other people's data, which is not in the repository."""
    folder = os.environ.get("FEDLOOM_TEST_DATA")
    if not folder:
        pytest.skip("FEDLOOM_TEST_DATA is not set")
    return Path(folder).resolve()
