"""DTensor, DDP and FSDP2, on real processes that talk through gloo on the loopback interface."""

import gc
import math
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import operators

import torch_normops
from torch_normops._ops import OPERATORS

MESHES = [(2,), (3,), (2, 2)]
CASES = {
    "operators_and_gradients": [(3,), (2, 2)],
    "every_sample_call": [(2,)],
    "partial_and_strided_input": [(2, 2)],
    "in_place_group_norm": [(3,), (2, 2)],
    "bad_arguments": [(2,)],
    "only_numbers_for_each_line_cross": [(2, 2)],
    "accuracy_of_split_lines": [(3,)],
    "extrema_of_split_lines": [(3,), (2, 2)],
    "layout_of_split_lines": [(2,)],
    "bits_of_split_lines": [(2,)],
    "second_derivatives_of_split_lines": [(2,)],
    "compiled_split_lines": [(3,)],
    "split_lines_through_inductor": [(3,)],
    "accuracy_of_split_classes": [(3,)],
    "losses_of_split_classes": [(3,), (2, 2)],
    "losses_in_loss_parallel": [(2,)],
    "split_head": [(3,), (2, 2)],
    "split_head_in_16_bits": [(3,)],
    "only_numbers_for_each_row_cross": [(2,)],
    "sampling": [(2,)],
    "wrong_targets": [(3,)],
    "compiled_losses": [(3,)],
    "compile_caches": [(2,)],
    "communication_under_override": [(2,)],
    "seeded_fill": [(1,), *MESHES],
    "unseeded_fill": MESHES,
    "memory_of_a_fill": [(2,)],
    "ranks_outside_the_mesh": [(3,)],
    "compiled_operators": [(2,)],
    "ddp": [(2,)],
    "fsdp2": [(2,), (2, 2)],
}
# Imported once, by the process that the ranks are forked from.
PRELOADED = [
    *("pytest", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.fsdp"),
    *("torch.distributed.tensor.parallel", "torch.testing._comparison", "torch_normops"),
]


def run_rank(rank, shape, store, check):
    gc.freeze()  # or a collection would copy every page that the rank was forked with
    import distributed_checks
    import split_class_checks
    import split_line_checks

    run = (vars(distributed_checks) | vars(split_line_checks) | vars(split_class_checks))[check]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=math.prod(shape))
    names = ("outer", "inner")[: len(shape)]
    with torch_normops.strict():
        run(dist.init_device_mesh("cpu", shape, mesh_dim_names=names))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "shape"), [(check, shape) for check in CASES for shape in CASES[check]], ids=str
)
def test_on_every_rank(check, shape, tmp_path):
    multiprocessing.set_forkserver_preload(PRELOADED)
    arguments = shape, tmp_path / "store", check
    torch.multiprocessing.start_processes(
        run_rank, arguments, math.prod(shape), start_method="forkserver"
    )


@pytest.mark.parametrize("name", [n for n, op in operators().items() if op._schema.arguments])
def test_every_tensor_of_every_operator_has_a_role(name):
    described, schema = OPERATORS[name], operators()[name]._schema
    assert set(described.tensors) == {a.name for a in schema.arguments if "Tensor" in str(a.type)}
    assert len(described.results) == len(schema.returns)


REGISTERED = """
import torch
from torch.distributed.tensor import DTensor
assert "normops" in torch.compiler.list_backends()
assert torch.ops.normops.softmax.default in DTensor._op_dispatcher._custom_op_handlers
assert "torch_normops" not in repr(sys.modules["torch._dynamo"].__spec__.loader)
"""
STAYS_LIGHT = """
import torch_normops
assert not {"torch._dynamo", "torch._inductor", "torch.distributed.tensor"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [STAYS_LIGHT, "import torch._dynamo, torch.distributed.tensor, torch_normops"],
    ids=["ours first", "ours last"],
)
def test_importing_the_package_is_enough(imports):
    home = Path(torch_normops.__file__).parents[1]
    subprocess.run(
        [sys.executable, "-c", f"import sys\n{imports}{REGISTERED}"], cwd=home, check=True
    )
