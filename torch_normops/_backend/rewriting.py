"""Replaces calls in Dynamo's graph by drop-ins, which are then traced like any other function."""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node, map_arg

from torch_normops._backend import policy
from torch_normops._backend.nodes import called_name, example, first_input
from torch_normops._fallback import strict
from torch_normops._library import ops
from torch_normops._stock_calls import DROP_INS, Function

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
                    _replace(node, *DROP_INS[stock])
            module.recompile()


def _callee(node: Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if node.op == "call_function" else None


def _replace(node: Node, name: str, drop_in: Function) -> None:
    source = first_input(node)
    if not isinstance(source, Node) or type(example(source)) is not FakeTensor:
        return  # a tensor subclass, for one
    activation = _activation_after(node) if name == "group_norm" else None
    if not policy.beats_inductor(name, node, bool(activation)) or not _has_kernel(node, drop_in):
        return
    if activation:
        drop_in = partial(drop_in, activation=activation)
        _absorb_next(node)
    node.op, node.target = "call_function", _keeping_strides(name, drop_in, example(node))


def _fuse_into_operator(node: Node) -> None:
    """For a norm that was switched already, but not fused."""
    output = node.next
    if (
        node.args[5:] == ("none",)
        and (output.target, output.args) == (operator.getitem, (node, 0))
        and all(user is output or not user.users for user in node.users)
        and (activation := _activation_after(output))
    ):
        node.update_arg(5, activation)
        _absorb_next(output)


def _has_kernel(node: Node, drop_in: Function) -> bool:
    """Asks the drop-in itself, with the examples."""
    try:
        with strict(), torch.no_grad(), example(first_input(node)).fake_mode:
            drop_in(*map_arg(node.args, example), **map_arg(node.kwargs, example))
    except NotImplementedError:
        return False
    return True


def _activation_after(norm: Node) -> str | None:
    """Only the very next node counts: one in between could switch autograd or autocast."""
    user = norm.next
    if list(norm.users) != [user] or "out" in user.kwargs:
        return None
    if user.target is F.silu:
        return "silu"
    if user.target is F.gelu:
        return "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else "gelu"
    return None


def _absorb_next(node: Node) -> None:
    absorbed = node.next
    absorbed.replace_all_uses_with(node)
    node.graph.erase_node(absorbed)


def _keeping_strides(name: str, drop_in: Function, traced: Any) -> Function:
    """Later nodes, such as views, were traced for the strides of PyTorch's result."""
    orders = [t.dim_order() for t in ([traced] if isinstance(traced, Tensor) else traced)]

    def call(*args: Any, **kwargs: Any) -> Any:
        result = drop_in(*args, **kwargs)
        if isinstance(result, Tensor):
            return _in_order(result, orders[0])
        return type(result)(list(map(_in_order, result, orders)))

    call.__name__ = call.__qualname__ = f"normops_{name}"
    return call


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    if tensor.dim_order() == order:
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])
