"""What the package assumes of PyTorch's internals, where a change would otherwise go unnoticed."""

import importlib
import logging
import pkgutil
import sys

import pytest
import torch
import torch.nn.functional as F
from processes import run

from torch_normops import _fallback
from torch_normops._backend import policy, rewriting
from torch_normops._constants import constant_when_compiled, never_compiled_alone
from torch_normops._import_hooks import import_after


@pytest.mark.parametrize("name", _fallback._OPEN_CLASSES)
def test_a_class_that_goes_by_name_still_has_one_of_those(name):
    cls = pkgutil.resolve_name(name.replace(".functional_collectives", "._functional_collectives"))
    assert f"{cls.__module__}.{cls.__name__}" in _fallback._OPEN_CLASSES


def test_the_backend_knows_dynamos_examples():
    recognized = []

    def backend(graph_module, example_inputs):
        (node,) = graph_module.graph.find_nodes(op="call_function", target=F.normalize)
        recognized.append(rewriting._is_on_plain_tensors(node))
        return graph_module

    for dynamic in (False, True):
        torch.compiler.reset()
        function = torch.compile(lambda x: F.normalize(x), backend=backend, dynamic=dynamic)
        function(torch.ones(2, 3))
    assert recognized == [True, True]


def test_the_backend_knows_every_method_that_reshapes_in_place():
    def reshapes(name):
        packet = getattr(torch.ops.aten, name, None)
        overloads = packet.overloads() if packet else ()
        return any(torch.Tag.inplace_view in getattr(packet, o).tags for o in overloads)

    in_place = (name for name in dir(torch.Tensor) if name.endswith("_") and name[0] != "_")
    keep_strides = {"detach_", "rename_"}
    assert set(filter(reshapes, in_place)) - keep_strides == rewriting._RESHAPING_IN_PLACE


def test_the_backends_policy_names_real_functions():
    names = policy._PRODUCTS | policy._CONVOLUTIONS | policy._BETWEEN_SOFTMAX_AND_PRODUCT
    assert names - {"getitem"} <= {*dir(torch), *dir(torch.Tensor), *dir(F)}


def test_a_constant_is_marked_as_pytorch_marks_it():
    marked = constant_when_compiled(lambda: 0), torch.compiler.assume_constant_result(lambda: 0)
    assert vars(marked[0]) == vars(marked[1])


def test_a_function_is_kept_from_being_compiled_alone():
    def is_compiled(x):
        return x + 1, torch.compiler.is_dynamo_compiling()

    @torch.compiler.disable(recursive=False)
    def eager_caller(x):
        return is_compiled(x)[1]

    def is_compiled_from(caller):
        torch.compiler.reset()
        return torch.compile(lambda x: caller(x), backend="eager")(torch.ones(1))

    assert is_compiled_from(eager_caller)
    torch.compiler.reset()
    never_compiled_alone(is_compiled)
    assert not is_compiled_from(eager_caller)
    assert is_compiled_from(lambda x: is_compiled(x)[1])


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def write(name, source=""):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()

    yield write
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_imported", [False, True])
def test_a_follower_that_fails_is_only_logged(is_imported, write_module, caplog):
    write_module("leader")
    write_module("follower", "from leader import _renamed")
    if is_imported:
        importlib.import_module("leader")
    import_after("leader", "follower")
    importlib.import_module("leader")
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "could not register with leader" in record.getMessage()
    assert "_renamed" in caplog.text


def test_the_hook_lives_with_another_that_asks_every_finder(write_module):
    class AskingTheOthers:
        def find_spec(self, *arguments):
            specs = (f.find_spec(*arguments) for f in sys.meta_path if f is not self)
            return next(filter(None, specs), None)

    write_module("leader")
    write_module("follower")
    sys.meta_path.insert(0, AskingTheOthers())
    import_after("leader", "follower")
    importlib.import_module("leader")
    assert "follower" in sys.modules


IN_SPITE_OF_US = """
import sys, torch_normops
sys.modules["torch_normops._backend"] = sys.modules["torch_normops._dtensor.dispatch"] = None
import torch._dynamo, torch.distributed.tensor
"""


@pytest.mark.slow
def test_pytorchs_modules_import_though_ours_cannot():
    assert run(sys.executable, "-c", IN_SPITE_OF_US).count("could not register with") == 2
