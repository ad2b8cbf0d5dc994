import os

# Process groups in tests listen on loopback only.
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
# Read when torch is imported. Threads that spin for long starve the other processes of a test.
os.environ["GOMP_SPINCOUNT"] = "10000"

import hypothesis
import pytest
import torch

import placement.cluster
from tests.support.models import WRITERS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

STOCK_LOADER = torch.storage._load_from_bytes


@pytest.fixture
def without_megatron(monkeypatch):
    """Importing megatron-core changes how tensors pickle. A replica never does, but tests have."""
    monkeypatch.setattr(torch.storage, "_load_from_bytes", STOCK_LOADER)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {kind: write(tmp_path_factory.mktemp(kind)) for kind, write in WRITERS.items()}


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param


@pytest.fixture
def model(models, kind):
    return models[kind]


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    from tests.support.flow import write_pipelines

    return write_pipelines(tmp_path_factory.mktemp("flow"))


@pytest.fixture(scope="session")
def cluster():
    """One private cluster for all tests: `antiphon.train` uses the one that is connected."""
    with placement.cluster.cluster():
        yield


def pytest_collection_modifyitems(items):
    """Quick tests run first, and those on the shared cluster last.

    Tests with a cluster of their own come between: while a machine has two, Ray Train cannot tell
    which dashboard to ask whether a driver has died, and never cleans up after it.
    """
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
    items.sort(key=lambda item: ("cluster" in item.fixturenames, "cluster" in item.keywords))
