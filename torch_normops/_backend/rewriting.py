"""Replaces calls in Dynamo's graph by those that their drop-ins make."""

import operator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from torch_normops._backend import policy
from torch_normops._backend.nodes import (
    as_tensors,
    called_name,
    example,
    example_results,
    first_input,
)
from torch_normops._backend.recording import Recording
from torch_normops._backend.stock_calls import DROP_INS, Function
from torch_normops._fallback import strict
from torch_normops._library import ops
from torch_normops._wrappers import is_pytorchs, is_wrapped

# These change an example value in place, so that it no longer shows what its node returned.
_RESHAPING_IN_PLACE = {
    *("t_", "transpose_", "swapdims_", "swapaxes_", "squeeze_", "unsqueeze_"),
    *("as_strided_", "resize_", "resize_as_", "set_"),
}


def rewrite(graph_module: GraphModule) -> None:
    """Subgraphs, such as checkpointed regions, are rewritten too."""
    for module in graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        nodes = list(module.graph.nodes)
        if _RESHAPING_IN_PLACE.isdisjoint(map(called_name, nodes)):
            for node in nodes:
                if node.target is ops.group_norm.default:
                    _fuse_into_operator(node)
                elif (stock := _callee(node)) in DROP_INS:
                    name, drop_in = DROP_INS[stock]
                    if _calls_pytorchs(node, name):
                        _replace(node, name, drop_in)
            module.recompile()


def _callee(node: Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def _calls_pytorchs(node: Node, name: str) -> bool:
    """Dynamo finds PyTorch's functions by name, and so takes an application's wrapper for one."""
    return is_pytorchs(_callee(node), name) and not is_wrapped(name)


def _replace(node: Node, name: str, drop_in: Function) -> None:
    if not _is_on_plain_tensors(node):
        return
    activation = _activation_after(node) if name == "group_norm" else None
    if not policy.beats_inductor(name, node, bool(activation)):
        return
    results = _results(node)
    recording = _record(node, partial(drop_in, activation=activation) if activation else drop_in)
    if results is None or recording is None:
        return
    if activation:
        _absorb_next(node)
    replacements = recording.insert_before(node)
    for result, index in results.items():
        replacements[index].meta = result.meta
        result.replace_all_uses_with(replacements[index])
    for replaced in dict.fromkeys([*results, node]):
        node.graph.erase_node(replaced)


def _is_on_plain_tensors(node: Node) -> bool:
    """And on numbers, all with examples. Dynamo's example for a subclass is one of that class."""
    examples = map(example, node.all_input_nodes)
    return isinstance(first_input(node), Node) and all(
        type(value) in (FakeTensor, torch.SymInt, torch.SymFloat) for value in examples
    )


def _results(node: Node) -> dict[Node, int] | None:
    """The nodes that stand for its results, with their positions. None if a tuple is used whole."""
    if isinstance(example(node), Tensor):
        return {node: 0}
    results = {user: user.args[1] for user in node.users if user.target is operator.getitem}
    is_unpacked = len(results) == len(node.users) and all(type(i) is int for i in results.values())
    return cast(dict[Node, int], results) if is_unpacked else None


def _record(node: Node, drop_in: Function) -> Recording | None:
    """None if the drop-in has no kernel for the node's examples."""

    def with_traced_strides(*args: Any, **kwargs: Any) -> list[Tensor]:
        """Later nodes, such as views, were traced for the strides of PyTorch's result."""
        pairs = zip(as_tensors(drop_in(*args, **kwargs)), example_results(node), strict=True)
        return [_in_order(ours, traced.dim_order()) for ours, traced in pairs]

    try:
        with strict(), torch.no_grad(), example(first_input(node)).fake_mode:
            return Recording(with_traced_strides, node)
    except NotImplementedError:
        return None


def _fuse_into_operator(node: Node) -> None:
    """For a norm that was switched already, but not fused."""
    output = node.next
    if (
        node.args[5:6] == ("none",)
        and _is_on_plain_tensors(node)
        and policy.beats_inductor("group_norm", node, has_activation=True)
        and (output.target, output.args) == (operator.getitem, (node, 0))
        and all(user is output or not user.users for user in node.users)
        and (activation := _activation_after(output))
    ):
        node.update_arg(5, activation)
        _absorb_next(output)


def _activation_after(norm: Node) -> str | None:
    """Only the very next node counts: one in between could switch autograd or autocast."""
    user = norm.next
    if list(norm.users) != [user] or "out" in user.kwargs:
        return None
    if _calls_pytorchs(user, "silu"):
        return "silu"
    if _calls_pytorchs(user, "gelu"):
        return "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else "gelu"
    return None


def _absorb_next(node: Node) -> None:
    absorbed = node.next
    absorbed.replace_all_uses_with(node)
    node.graph.erase_node(absorbed)


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    if tensor.dim_order() == order:
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
