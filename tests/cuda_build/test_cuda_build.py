"""The real CUDA extension as `make test-cuda-build` leaves it, and the compiler's report on it."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch._subclasses import FakeTensorMode

from torch_normops import functional
from torch_normops._library import NO_CUDA

BUILD = Path(__file__).parents[2] / "build/cuda"
ARCHITECTURES = ["80", "90"]


class Resources(NamedTuple):
    architecture: str
    name: str  # mangled
    stack_bytes: int
    spilled_bytes: int
    registers: int


@pytest.fixture(scope="module")
def resources():
    entries = re.findall(
        r"Compiling entry function '(\w+)' for 'sm_(\d+)'.*?"
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
        r".*?Used (\d+) registers",
        (BUILD / "build.log").read_text(),
        re.DOTALL,
    )
    return [
        Resources(sm, name, int(stack), int(out) + int(back), int(used))
        for name, sm, stack, out, back, used in entries
    ]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def kernels(request, resources):
    """Each kernel's resources and PTX, for one architecture."""
    ptx = "".join(path.read_text() for path in BUILD.glob(f"kept/*.compute_{request.param}.ptx"))
    code = {
        body.partition("(")[0]: body.partition("\n.func")[0] for body in ptx.split(".entry ")[1:]
    }
    reported = [kernel for kernel in resources if kernel.architecture == request.param]
    assert code
    assert sorted(code) == sorted(kernel.name for kernel in reported)
    return [(kernel, code[kernel.name]) for kernel in reported if "run_kernel" in kernel.name]


def test_every_operator_has_a_cuda_kernel():
    assert NO_CUDA is None
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("normops::")}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert {name for name in names if not has_kernel(name, "CUDA")} == {
        "normops::_cpu_instruction_set"
    }


def test_drop_ins_send_cuda_tensors_to_the_operators():
    with FakeTensorMode():
        y = functional.softmax(torch.empty(2, 3, device="cuda"), -1)  # under strict()
    assert y.is_cuda


def test_the_cpu_kernels_work_in_a_cuda_build():
    assert functional.softmax(torch.zeros(4), 0).tolist() == [0.25] * 4


def is_float64(kernel):
    # In a mangled name, `Id` opens a list of template arguments that starts with double.
    return re.search(r"Id[EdL]", kernel.name)


def test_only_float64_kernels_may_spill(kernels):
    assert [k.name for k, _ in kernels if k.spilled_bytes and not is_float64(k)] == []


def test_no_array_is_kept_in_local_memory(kernels):
    """That shows as a stack frame, and not as a spill."""
    for kernel, ptx in kernels:
        assert "__local_depot" not in ptx, kernel.name
        # CUDA's own sine has a frame for huge angles, which ours never are.
        if not kernel.spilled_bytes and "trig_reduction_slowpath" not in ptx:
            assert kernel.stack_bytes == 0, kernel.name


def test_the_largest_block_has_enough_registers(kernels):
    for kernel, ptx in kernels:
        threads = int(re.search(r"\.maxntid (\d+)", ptx)[1])
        assert -(-kernel.registers // 8) * 8 * threads <= 65536, kernel.name


def test_data_moves_128_bits_at_a_time(kernels):
    wide = r"\.(v4\.[buf]32|v2\.[buf]64)"
    for kernel, ptx in kernels:
        if re.search("MergeKernel|Standardizer.*Kernel", kernel.name):  # a few values for a strand
            continue
        if "Accumulate" in kernel.name:  # whose three buffers start at unrelated offsets
            continue
        if "ColumnKernel" in kernel.name:
            assert re.search(r"cp\.async\S* .*, 16;", ptx), kernel.name
        elif "TruncatedNormal" not in kernel.name:
            assert re.search(r"ld\.global(\.nc)?" + wide, ptx), kernel.name
        if not re.search(
            "Extrema|StrandMoments|StrandSums|SumDownRows|SumAcrossColumns|TopK"
            "|(Variance|LogProbs)(?!Backward)",
            kernel.name,
        ):
            assert re.search(r"st\.global(\.wb)?" + wide, ptx), kernel.name


def test_no_atomics(kernels):
    assert [kernel.name for kernel, ptx in kernels if re.search(r"\s(atom|red)\.", ptx)] == []
