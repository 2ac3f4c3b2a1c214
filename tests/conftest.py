import gc
import logging
import sys

import pytest
import torch
from hypothesis import settings

import erpn_d2
from erpn_d2.data.synthetic import write_synthetic_dataset

gc.set_threshold(100_000)  # each full collection scans all of torch
settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", params=["cpu", *(["cuda"] * torch.cuda.is_available())])
def device(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # otherwise it would depend on the test order
        torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def use_temporary_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ERPN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """The directory of a small dataset, registered as synthetic_train and synthetic_val."""
    directory = tmp_path_factory.mktemp("data") / "synthetic"
    write_synthetic_dataset(directory, {"train": 40, "val": 8}, height=96, width=128)
    erpn_d2.register_dataset("synthetic", directory)
    return directory


@pytest.fixture
def dataset_name(request):
    """A dataset name that no other test uses."""
    return f"dataset{abs(hash(request.node.nodeid))}"


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    """An unregistered dataset, of the minimum size for a run."""
    directory = tmp_path_factory.mktemp("data") / "tiny"
    write_synthetic_dataset(directory, {"train": 7, "val": 3}, height=64, width=96)
    return directory


@pytest.fixture(scope="session")
def trained_run(tiny_dataset, tmp_path_factory):
    """A finished run of four iterations. Tests that modify it must copy it."""
    from tests.engine.helpers import train_tiny_run

    return train_tiny_run(tiny_dataset, tmp_path_factory.mktemp("runs") / "run")


@pytest.fixture
def logged_warnings(monkeypatch):
    """The messages that the plugin logs as warnings."""
    messages = []
    logger = logging.getLogger("detectron2.erpn")
    monkeypatch.setattr(logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


@pytest.fixture
def compiled_functions(monkeypatch):
    """The names of the functions that were called through `torch.compile`."""
    names = set()

    def record_calls(function, **options):
        return lambda *inputs: names.add(function.__qualname__) or function(*inputs)

    monkeypatch.setattr(torch, "compile", record_calls)
    return names


@pytest.fixture(scope="module")
def few_refit_samples():
    """Lower the sample counts of `erpn_d2.adaptation`, whose time is cubic in them."""
    counts = {
        "views._MIN_VIEWS": 12,
        "roi_samples.POSITIVE_COUNT": 256,
        "roi_samples.NEGATIVE_COUNT": 256,
        "roi_samples.MAX_VECTORS": 256,
        "svm_fitting.NEGATIVE_COUNT": 256,
        "svm_fitting.EMBEDDING_DIM": 64,
        "svm_fitting._SEARCH_SAMPLES": 64,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, count in counts.items():
            monkeypatch.setattr(f"erpn_d2.adaptation.{name}", count)
        for name in "_POSITION_COUNT", "_NEW_CLASS_POSITION_COUNT":
            monkeypatch.setattr(sys.modules["erpn_d2.adaptation.adapt"], name, 1500)
        yield
