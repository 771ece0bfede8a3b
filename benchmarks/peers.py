"""The other implementations that ours is timed against. Each library is optional."""

import importlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from benchmarks.chain import Call
from benchmarks.errors import CannotRun, NotInstalled
from torch_normops._check.workloads import CONTESTS, Contest, Workload


@dataclass(frozen=True)
class Peer:
    ops: Collection[str]
    # The ways that it offers of running the forward pass, of which the fastest counts.
    calls: Callable[[Workload, Contest], list[Call]]
    # Only PyTorch's own have a backward pass, run on every device and share our threads.
    is_torch: bool = False


def compile_whole(call: Call) -> Call:
    """One graph from Inductor, specialized to the shape."""

    def whole() -> Any:
        return call()

    # Dynamo files graphs by code object, and would try each earlier graph's guards first.
    whole.__code__ = whole.__code__.replace()
    compiled = torch.compile(whole, fullgraph=True, dynamic=False)
    try:
        compiled()
    except torch._dynamo.exc.TorchDynamoException as error:
        raise CannotRun(f"does not compile as one graph ({type(error).__name__})") from error
    return compiled


def _require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise NotInstalled(str(error)) from error


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _as_one_dim(workload: Workload, contest: Contest) -> tuple[Tensor, int]:
    """The input with its reduced dims merged beforehand, and the dim that they became."""
    first, last = workload.arg[0], workload.arg[-1]
    if last - first >= len(workload.arg):
        raise CannotRun("reduces adjacent dims only")
    return contest.inputs[0].flatten(first, last), first


_LAST_DIM_NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
_ONNX_OPS = ("softmax", "log_softmax", "l2_normalize", "instance_norm", "instance_norm_leaky_relu")


def _onnxruntime(workload: Workload, contest: Contest) -> list[Call]:
    node = _require("onnx").helper.make_node
    x, *others = contest.inputs
    x, axis = _as_one_dim(workload, contest) if workload.arg else (x, 1)
    if workload.op in _LAST_DIM_NORMS:
        if axis != x.dim() - 1:
            raise CannotRun("normalizes the last dims only")
        x = x.reshape(1, -1, x.size(-1))
        others = [t.flatten() for t in others]
        others[0] = others[0].view(x.shape) if workload.op.startswith("add_") else others[0]
    inputs = dict(zip("xabc", (x, *others), strict=False))
    names, ends = list(inputs), ["y", "", "", "sum"]
    instance_norm = partial(node, "InstanceNormalization", names)
    fused = {"domain": "com.microsoft", "epsilon": 1e-5}
    graphs = {
        "softmax": [[node("Softmax", ["x"], ["y"], axis=axis)]],
        "log_softmax": [[node("LogSoftmax", ["x"], ["y"], axis=axis)]],
        "l2_normalize": [
            [node("LpNormalization", ["x"], ["y"], axis=axis, p=2)],
            [node("ReduceL2", ["x"], ["norm"], axes=[axis]), node("Div", ["x", "norm"], ["y"])],
        ],
        "layer_norm": [[node("LayerNormalization", names, ["y"])]],
        "rms_norm": [[node("SimplifiedLayerNormalization", names, ["y"], epsilon=1e-5)]],
        "add_layer_norm": [[node("SkipLayerNormalization", names, ends, **fused)]],
        "add_rms_norm": [[node("SkipSimplifiedLayerNormalization", names, ends, **fused)]],
        "instance_norm": [[instance_norm(["y"])]],
        "instance_norm_leaky_relu": [[instance_norm(["z"]), node("LeakyRelu", ["z"], ["y"])]],
    }[workload.op]
    inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
    calls = [_onnx_call(nodes, inputs) for nodes in graphs]
    if not any(calls):
        raise CannotRun(f"has no {_dtype_name(x)} kernel")
    return [call for call in calls if call]


def _onnx_call(nodes: list[Any], inputs: dict[str, Tensor]) -> Call | None:
    """Bound to the inputs' memory and to ready outputs, so that a run copies nothing."""
    onnx, runtime, x = _require("onnx"), _require("onnxruntime"), inputs["x"]
    names = {torch.float32: "FLOAT", torch.float64: "DOUBLE"}
    element = getattr(onnx.TensorProto, names.get(x.dtype, _dtype_name(x).upper()))
    outputs = {name: torch.empty_like(x) for name in nodes[-1].output if name}
    ends = [
        [onnx.helper.make_tensor_value_info(name, element, t.shape) for name, t in end.items()]
        for end in (inputs, outputs)
    ]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "peer", *ends),
        opset_imports=[
            onnx.helper.make_opsetid("", 17),
            onnx.helper.make_opsetid("com.microsoft", 1),
        ],
        ir_version=8,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    errors = runtime.capi.onnxruntime_pybind11_state
    try:
        session = runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except (errors.NotImplemented, errors.InvalidGraph):
        return None
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            bind(name, "cpu", 0, element, tensor.shape, tensor.data_ptr())
    results = tuple(outputs.values()) if len(outputs) > 1 else outputs["y"]

    def call(_bound: object = inputs) -> Any:  # the binding does not keep their memory alive
        session.run_with_iobinding(binding)
        return results

    return call


def _numpy(workload: Workload, contest: Contest) -> list[Call]:
    """It finds the indices alone, on one thread."""
    _require("numpy")
    x, axis = _as_one_dim(workload, contest)
    if x.dtype == torch.bfloat16:
        raise CannotRun("has no bfloat16")
    ends = [end for end in ("min", "max") if end in workload.op]
    searches = [getattr(x.numpy(), "arg" + end) for end in ends]
    return [lambda: [search(axis) for search in searches]]


@cache
def _start_tensorflow() -> Any:
    """Its thread counts can be set only once."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    tf = _require("tensorflow")
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(torch.get_num_threads())
    tf.config.threading.set_inter_op_parallelism_threads(1)
    return tf


def _tensorflow(workload: Workload, contest: Contest) -> list[Call]:
    """The raw op, with its operands made beforehand. DLPack hands over the result."""
    tf = _start_tensorflow()
    generate = partial(
        tf.raw_ops.StatelessTruncatedNormalV2,
        shape=tf.constant(workload.shape, tf.int64),
        key=tf.constant([1], tf.uint64),
        counter=tf.constant([2, 0], tf.uint64),
        alg=tf.constant(1),
        dtype=tf.as_dtype(_dtype_name(contest.inputs[0])),
    )
    return [lambda: from_dlpack(tf.experimental.dlpack.to_dlpack(generate()))]


def _top_k_first(workload: Workload, contest: Contest) -> list[Call]:
    """The best that plain PyTorch does for sampling: it filters and draws among the top k alone."""
    top_k, percent = workload.arg
    if top_k == 0:
        raise CannotRun("needs a top_k")

    def call() -> Tensor:
        values, indices = contest.inputs[0].reshape(-1, workload.shape[-1]).topk(top_k)
        p = values.float().softmax(-1)
        drawn = p.masked_fill(p.cumsum(-1) - p >= percent / 100, 0).multinomial(1)
        return indices.gather(-1, drawn)

    return [call]


PEERS = {
    "eager": Peer(CONTESTS, lambda _, contest: [contest.stock], is_torch=True),
    "compile": Peer(CONTESTS, lambda _, contest: [compile_whole(contest.stock)], is_torch=True),
    "topk_first": Peer(("sample",), _top_k_first, is_torch=True),
    "onnxruntime": Peer(_ONNX_OPS + _LAST_DIM_NORMS, _onnxruntime),
    "numpy": Peer(("max", "min", "minmax"), _numpy),
    "tensorflow": Peer(("truncated_normal",), _tensorflow),
}
