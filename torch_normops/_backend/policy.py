"""Where our kernels beat Inductor's code. The measurements are in docs/models.md.

Each of ours wins on its own. But Inductor fuses an op with its neighbours, and the pass over memory
that this saves can be worth more.
"""

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_normops._backend.nodes import called_name, example, first_input
from torch_normops._layout import has_gaps

# Below this many elements, calling an operator costs more than its kernel saves.
_LEAST_SIZE = 2**15

_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_VIEWS = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "getitem"}
_BETWEEN_SOFTMAX_AND_PRODUCT = _VIEWS | {"dropout", "to", "type", "type_as", "half", "bfloat16"}


def beats_inductor(name: str, node: Node, has_activation: bool) -> bool:
    """``name`` is that of the drop-in for the node."""
    if has_activation:
        return True
    source = first_input(node)
    input = example(source)
    if not input.is_cpu or statically_known_true(input.numel() < _LEAST_SIZE):
        return False  # nothing has been measured on a GPU
    if name == "group_norm":
        return True
    if name in ("softmax", "log_softmax"):
        return not _is_attention(node)
    if has_gaps(input) or not _is_in_memory(source):
        return False
    return name != "normalize" or all(map(_reads_memory, node.users))


def _is_attention(node: Node) -> bool:
    """Inductor can turn a softmax and the products around it into one attention kernel."""
    return any(
        called_name(user) in _PRODUCTS
        or (called_name(user) in _BETWEEN_SOFTMAX_AND_PRODUCT and _is_attention(user))
        for user in node.users
    )


def _is_in_memory(node: Node) -> bool:
    """Whether Inductor would have to write the node's value out in any case."""
    if called_name(node) in _VIEWS:
        return _is_in_memory(first_input(node))
    return node.op == "placeholder" or called_name(node) in _PRODUCTS | _CONVOLUTIONS


def _reads_memory(user: Node) -> bool:
    if called_name(user) in _VIEWS:
        return all(map(_reads_memory, user.users))
    return user.op == "output" or called_name(user) in _PRODUCTS | _CONVOLUTIONS
