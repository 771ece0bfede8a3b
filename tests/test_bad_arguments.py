"""Every argument of every registered operator, the internal ones too, made wrong in each way.

The cases come from the schemas and the roles, so a new operator is covered as soon as it is
described. A new kind of option fails here until `valid_arguments` and `MISTAKES` know it. The
wording of the messages is pinned in test_interface.py.
"""

import math
import re

import pytest
import torch
from checks import assert_same_bits
from support import HAS_GPU, operators

from torch_normops import _ops
from torch_normops._ops._description import Lines, Role

OPERATORS = {name: op for name, op in operators().items() if op._schema.arguments}
INT64_MAX = 2**63 - 1
INTEGERS = {
    **dict.fromkeys(("target", "seeds", "row_top_k"), torch.int64),
    "high": torch.int16,
    "low": torch.uint8,
}


def valid_arguments(op):
    described = _ops.OPERATORS[op._opname]
    groups = 6 if "instance" in op._opname else 3
    per_line = (2, groups) if described.lines is Lines.GROUPS else (2, 5)
    shapes = {
        Role.FULL: (2, 6, 5),
        Role.PER_LINE: per_line,
        Role.PER_CHANNEL: (6,),
        Role.PER_POSITION: (6,),
        Role.PER_CLASS: (6,),
    }
    if "linear" in op._opname:
        shapes |= {Role.FULL: (2, 5), Role.PER_LINE: (2,)}
    values = {
        "num_groups": 3,
        "eps": 1e-5,
        "activation": "silu",
        "weight_offset": 1.0,
        "negative_slope": 0.1,
        "centered": True,
        "statistics_given": False,
        "output_mask": [True] * 3,
        "axes": [1],
        "dim": [1],
        "keepdim": False,
        "correction": 1.0,
        "root": True,
        "dtype": None,
        "input_dtype": torch.float32,
        "shape": [2, 3],
        "key": torch.tensor([1]),
        "counter": torch.tensor([2, 3]),
        "alg": 1,
        "mean": 0.0,
        "std": 1.0,
        "offset": 0,
        **dict.fromkeys(("temperature", "softcap", "top_p", "min_p"), 0.5),
        **dict.fromkeys(("ignore_index", "first_class", "step"), 0),
        **dict.fromkeys(("entropy", "total", "largest", "sorted"), True),
        **dict.fromkeys(("k", "top_k"), 2),
        "wanted": [True] * 3,
    }
    values |= {name: torch.rand(shapes[r]) for name, r in described.tensors.items() if r in shapes}
    values["linear_weight"] = torch.rand(6, 5)
    values |= {name: values[name].to(dtype) for name, dtype in INTEGERS.items() if name in values}
    return {argument.name: values[argument.name] for argument in op._schema.arguments}


UNSUPPORTED_DTYPES = [torch.int64, torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fn]
WRONG_DTYPES = [
    lambda t, dtype=dtype: t.new_empty(t.shape, dtype=dtype) for dtype in UNSUPPORTED_DTYPES
]
WRONG_SHAPES = [
    lambda t: t[None],
    lambda t: t.flatten()[0],
    lambda t: t[1:],
    lambda t: t[..., :0],
    lambda t: torch.cat([t, t], -1),
]
MISMATCHES = [*WRONG_SHAPES, *WRONG_DTYPES, torch.Tensor.double, torch.Tensor.half]
NOT_WORDS = [*WRONG_SHAPES, torch.Tensor.int, torch.Tensor.double]
BAD_DIMS = [[], [3], [-4], [1, 1], [1, -2], [0, 1, 2, 3], [INT64_MAX], [-INT64_MAX - 1]]
MISTAKES = {
    "num_groups": [0, -1, -3, 4, 12, 2**32 + 3, INT64_MAX, -INT64_MAX - 1],
    "eps": [math.nan],
    "correction": [math.nan],
    "weight_offset": [math.nan],
    "negative_slope": [math.nan],
    "activation": ["", "tanh", "SiLU", "silu\0"],
    "axes": [*BAD_DIMS, [0, 2], [1, 0], [-2], [-1, 0], [INT64_MAX, -INT64_MAX - 1]],
    "dim": BAD_DIMS,
    "dtype": UNSUPPORTED_DTYPES,
    "input_dtype": UNSUPPORTED_DTYPES,
    "shape": [[-1], [2, -3], [-2, -3], [0, -1], [2**32, 2**32], [2**21] * 3, [INT64_MAX, 2]],
    "alg": [0, 2, 3, -1, 2**32 + 1],
    "std": [-1.0, -1e-300, -math.inf, math.nan],
    "offset": [-1, -(2**62), INT64_MAX - 5, INT64_MAX],
    **dict.fromkeys(("temperature", "softcap"), (-1.0, 1e-20, math.inf, math.nan)),
    **dict.fromkeys(("top_p", "min_p"), (-0.1, 1.1, math.nan)),
    **dict.fromkeys(("top_k", "step"), (-1, -(2**62))),
    "k": [-1, 7, INT64_MAX],
}


def mistakes(op_name, name):
    """Values, or for a tensor, functions that make one from the valid value."""
    described = _ops.OPERATORS[op_name]
    if name not in described.tensors:
        return MISTAKES[name]
    if described.tensors[name] is Role.SEED:
        return NOT_WORDS
    if name in INTEGERS:
        return [*WRONG_SHAPES, torch.Tensor.float, torch.Tensor.bool]
    if name.startswith("row_"):  # of any real dtype
        return [*WRONG_SHAPES, torch.Tensor.bool, torch.Tensor.cfloat]
    if name == "weight" and described.tensors[name] is Role.PER_CLASS:  # of any floating one
        return [*WRONG_SHAPES, *WRONG_DTYPES]
    if name == "linear_weight":  # with any number of classes
        return [*WRONG_SHAPES[:2], *MISMATCHES[3:]]
    return WRONG_DTYPES if name in (described.leader, "addend") else MISMATCHES


def can_be_wrong(_op, argument):
    takes_any = [("mean", "float"), ("ignore_index", "int"), ("first_class", "int")]
    return "bool" not in str(argument.type) and (argument.name, str(argument.type)) not in takes_any


def arguments_where(wanted):
    return pytest.mark.parametrize(
        ("op_name", "name"),
        [
            (op_name, argument.name)
            for op_name, op in OPERATORS.items()
            for argument in op._schema.arguments
            if wanted(op, argument)
        ],
    )


def is_tensor(argument):
    return "Tensor" in str(argument.type)


def refusal(op_name, arguments):
    """The error that a call raises, which must leave every tensor as it was."""
    tensors = [t for t in arguments.values() if isinstance(t, torch.Tensor)]
    dense = [t for t in tensors if t.layout == torch.strided and not (t.is_meta or t.is_nested)]
    storages = [
        torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage()) for t in dense
    ]
    before = [storage.clone() for storage in storages], [t._version for t in tensors]
    with pytest.raises((RuntimeError, IndexError)) as failure:
        OPERATORS[op_name](**arguments)
    assert_same_bits(storages, before[0])
    assert [t._version for t in tensors] == before[1]
    return f"{failure.type.__name__}: {failure.value}"


def assert_names(message, op_name, name=r"\w+"):
    public_name = {"_max": "amax", "_min": "amin"}.get(op_name, op_name)
    if op_name == "_truncated_normal_streams" and name == "key":
        name = "(key|counter)"  # more keys are fine, and it is the counters that are then too few
    assert re.search(rf"normops::({op_name}|{public_name}): .*\b{name}\b", message), message
    assert "INTERNAL ASSERT" not in message


@pytest.mark.parametrize("op_name", OPERATORS)
def test_the_call_without_a_mistake_works(op_name, device):
    op = OPERATORS[op_name]
    assert (op(**valid_arguments(op)) is None) == (not op._schema.returns)


@arguments_where(can_be_wrong)
@pytest.mark.parametrize(
    "other", ["meta", *[pytest.param("cuda", marks=pytest.mark.on_cuda)] * HAS_GPU]
)
def test_wrong_value_is_named_alike_on_every_device(op_name, name, other):
    for mistake in mistakes(op_name, name):
        messages = set()
        for device in ["cpu", other]:
            with torch.device(device):
                arguments = valid_arguments(OPERATORS[op_name])
            arguments[name] = mistake(arguments[name]) if callable(mistake) else mistake
            messages.add(refusal(op_name, arguments))
        (message,) = messages
        assert_names(message, op_name, name)


@arguments_where(can_be_wrong)
def test_wrong_value_is_refused_while_autograd_records(op_name, name):
    for mistake in mistakes(op_name, name):
        arguments = valid_arguments(OPERATORS[op_name])
        arguments[name] = mistake(arguments[name]) if callable(mistake) else mistake
        for value in arguments.values():
            if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
                value.requires_grad_()
        assert_names(refusal(op_name, arguments), op_name)


def has_company(op, argument):
    return is_tensor(argument) and sum(map(is_tensor, op._schema.arguments)) > 1


@arguments_where(has_company)
def test_tensor_on_another_device(op_name, name, device):
    arguments = valid_arguments(OPERATORS[op_name])
    arguments[name] = arguments[name].to("meta")
    message = refusal(op_name, arguments)
    assert_names(message, op_name, name)
    assert "meta" in message
    assert device in message


@arguments_where(lambda op, argument: has_company(op, argument) and str(argument.type) == "Tensor")
def test_none_for_a_tensor(op_name, name):
    arguments = valid_arguments(OPERATORS[op_name]) | {name: None}
    assert_names(refusal(op_name, arguments), op_name, name)


@arguments_where(lambda _, argument: is_tensor(argument))
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_tensor_whose_storage_was_freed(op_name, name, step, device):
    """As FSDP frees its parameters'. The null pointer must not pass for an absent tensor."""
    arguments = valid_arguments(OPERATORS[op_name])
    arguments[name] = arguments[name].repeat_interleave(step, -1)[..., ::step]
    arguments[name].untyped_storage().resize_(0)
    message = refusal(op_name, arguments)
    assert_names(message, op_name, name)
    assert "storage" in message


@arguments_where(lambda _, argument: is_tensor(argument))
def test_sparse_tensor(op_name, name):
    arguments = valid_arguments(OPERATORS[op_name])
    arguments[name] = arguments[name].to_sparse()
    assert "Sparse" in refusal(op_name, arguments)


@pytest.mark.parametrize(
    "op_name", [name for name in OPERATORS if re.search("group|instance", name)]
)
@pytest.mark.parametrize("shape", [(), (6,)], ids=str)
def test_group_norm_input_without_channels(op_name, shape, device):
    arguments = valid_arguments(OPERATORS[op_name]) | {"input": torch.rand(shape)}
    assert_names(refusal(op_name, arguments), op_name, "input")


@pytest.mark.parametrize(
    "op_name", [name for name in OPERATORS if re.search("max$|min$", name) and "soft" not in name]
)
def test_nothing_to_reduce(op_name, device):
    for dim in ([1], [0, 1], None):
        arguments = {"input": torch.empty(2, 0, 5), "dim": dim}
        assert_names(refusal(op_name, arguments), op_name, "input")


@pytest.mark.parametrize("op_name", [name for name in OPERATORS if name != "_accumulate_"])
def test_result_too_large_for_any_machine(op_name):
    """Expanded, the input itself takes no memory."""
    arguments = valid_arguments(OPERATORS[op_name])
    described = _ops.OPERATORS[op_name]
    for name, role in described.tensors.items():
        if "linear" in op_name and role is not Role.PER_CLASS:
            arguments[name] = arguments[name][:1].expand(2**60, *arguments[name].shape[1:])
        elif role is Role.FULL:
            arguments[name] = arguments[name][..., :1].expand(2, 6, 2**59)
        elif role is Role.PER_LINE and described.lines is Lines.DIMS:
            arguments[name] = arguments[name][..., :1].expand(2, 2**59)
    if "shape" in arguments:
        arguments["shape"] = [2**62]
    assert re.search("overflow|can't allocate|overlap", refusal(op_name, arguments))
