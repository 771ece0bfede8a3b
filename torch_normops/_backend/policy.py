"""Where our kernels beat Inductor's code. The measurements are in docs/models.md.

Each of ours wins on its own. But Inductor fuses an op with its neighbours, and the pass over memory
that this saves can be worth more.
"""

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_normops._backend.nodes import called_name, example, example_results, first_input
from torch_normops._layout import has_gaps

# Below this many elements, calling an operator costs more than its kernel saves.
_LEAST_SIZE = 2**15

_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "linear"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_VIEWS = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "getitem"}
_BETWEEN_SOFTMAX_AND_PRODUCT = _VIEWS | {"dropout", "to", "type", "type_as", "half", "bfloat16"}


def beats_inductor(name: str, node: Node, has_activation: bool) -> bool:
    """``name`` is that of the drop-in for the node."""
    source = first_input(node)
    input = example(source)
    if not input.is_cpu:
        return False  # nothing has been measured on a GPU
    # A checkpoint matches the tensors that its two passes save by position and shape alone, and one
    # of those passes may run eagerly, or through a graph that was compiled for other sizes.
    is_differentiated = any(result.requires_grad for result in example_results(node))
    if is_differentiated and name == "group_norm" and not _has_bias(node):
        return False  # only a saved bias would keep PyTorch's rstd from passing for our variance
    if has_activation:
        return True
    if statically_known_true(input.numel() < _LEAST_SIZE) and not is_differentiated:
        return False
    if name == "group_norm":
        return True
    if name in ("softmax", "log_softmax"):
        return not _is_attention(node)
    if has_gaps(input) or not _is_in_memory(source):
        return False
    return name != "normalize" or all(map(_reads_memory, node.users))


def _has_bias(norm: Node) -> bool:
    return (norm.args[3] if len(norm.args) > 3 else norm.kwargs.get("bias")) is not None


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
