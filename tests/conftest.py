import contextlib

import pytest
import torch
from support import DTYPES, HAS_GPU

import torch_normops


@pytest.fixture(autouse=True)
def seeded_and_strict(request):
    """No test can pass on stock PyTorch's result, unless it asks for the fallback."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("fallback"):
        yield
    else:
        with torch_normops.strict():
            yield


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    """Each device that has kernels. A test that takes this also runs on every instruction set."""
    # A default device is a TorchFunctionMode, which slows every call and hides the direct ones.
    with contextlib.nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("kernel")
            item.add_marker("on_" + item.callspec.params["device"])
