import contextlib
import gc

import pytest
import torch
import torchscript
from support import DTYPES, HAS_GPU, ops, seed_devices

import torch_normops


def pytest_addoption(parser):
    parser.addoption("--expect-kernels", help="stop unless this instruction set is the one in use")


def pytest_configure(config):
    """A run that is meant for other kernels must not pass on the usual ones."""
    expected, in_use = config.getoption("expect_kernels"), ops._cpu_instruction_set()
    if expected not in (None, in_use):
        raise pytest.UsageError(
            f"expected the {expected} kernels, but the {in_use} ones are in use"
        )


@pytest.fixture(autouse=True)
def seeded_and_strict(request):
    """No test can pass on stock PyTorch's result, unless it asks for the fallback."""
    seed_devices(0)
    if request.node.get_closest_marker("fallback"):
        yield
    else:
        with torch_normops.strict():
            yield


@pytest.fixture(autouse=True)
def gpu_still_works(request):
    """After an illegal access every later test would fail too, and bury the one at fault."""
    yield
    if request.node.get_closest_marker("on_cuda"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            request.session.shouldfail = f"{request.node.nodeid} left the GPU unusable"
            raise


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def device(request):
    """Each device that has kernels. A test that takes this also runs on every instruction set."""
    # A default device is a TorchFunctionMode, which slows every call and hides the direct ones.
    with contextlib.nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def pytest_collection(session):
    """Also where tests/startup is not on the path, as in the GPU check."""
    gc.set_threshold(100_000)


def pytest_collection_finish(session):
    gc.freeze()  # so that no collection goes through PyTorch's many objects again
    if any(item.get_closest_marker("models") for item in session.items):
        torchscript.restore_decorators()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("started_first") is None)
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("kernel")
            item.add_marker("on_" + item.callspec.params["device"])
