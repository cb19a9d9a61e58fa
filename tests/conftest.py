import os
import sys

import pytest
import torch

import attn_dispatch as ad
from attn_dispatch.contract import registry
from tests.poison import poison_replays

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def clean_dispatcher(shared_cache):
    """Default settings, a cache that is not the user's, and no backend left behind."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in [name for name in os.environ if name.startswith("ATTN_DISPATCH_")]:
            patch.delenv(variable)
        patch.setenv("ATTN_DISPATCH_CACHE_DIR", str(shared_cache))
        ad.configure()
        patch.setattr(registry, "_backends", registry.backends())  # which `register` replaces
        torch.manual_seed(0)
        yield


@pytest.fixture(autouse=True)
def nan_before_kernels():
    """A test that counts kernels, or wants stale memory, may `undo()` this."""
    with pytest.MonkeyPatch.context() as patch:
        poison_replays(patch)
        yield patch


@pytest.fixture(autouse=True)
def hoppers_kernels_compile(request):
    """Or the portable ones would pass their tests for them."""
    yield
    launch = sys.modules.get("attn_dispatch.backends._runtime.launch")
    if launch and request.node.get_closest_marker("gpu"):
        has_stepped_down, launch._has_stepped_down = launch._has_stepped_down, False
        assert not has_stepped_down


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache with nothing measured or checked yet."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("ATTN_DISPATCH_CACHE_DIR", str(folder))
    ad.configure()
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
