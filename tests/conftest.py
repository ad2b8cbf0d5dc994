import os

# Process groups in tests listen on loopback only.
os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
# Read when torch is imported. Threads that spin for long starve the other processes of a test.
os.environ["GOMP_SPINCOUNT"] = "10000"

import hypothesis
import pytest

import placement.cluster  # noqa: F401 (configures Ray before anything imports it)
from tests.support.models import WRITERS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return {kind: write(tmp_path_factory.mktemp(kind)) for kind, write in WRITERS.items()}


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param


@pytest.fixture
def model(models, kind):
    return models[kind]
