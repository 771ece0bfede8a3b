"""What the drop-ins of the norms share."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_normops._checkpoints import has_saved_tensor_hooks
from torch_normops._fallback import eps_falls_back, falls_back, goes_first
from torch_normops._journal import Journal
from torch_normops._layout import surely
from torch_normops._norm_steps import Options
from torch_normops._ops._results import widened
from torch_normops._recording import is_recorded

_journal = Journal()


def has_subclass(*tensors: Tensor | None) -> bool:
    return any(goes_first(tensor) for tensor in tensors)


def goes_in_steps(*tensors: Tensor | None) -> bool:
    """For a call with options that PyTorch lacks, which a subclass gets as calls of their own.

    A checkpoint's recomputation must repeat that though it may see plain tensors, since
    ``backward()`` on a subclass turns its rules off.
    """
    # A call that saves nothing may be made in only one of a checkpoint's passes.
    if not is_dynamo_compiling() and has_saved_tensor_hooks() and is_recorded(*tensors):
        return bool(_journal.decide(has_subclass, *tensors)) or has_subclass(*tensors)
    return has_subclass(*tensors)


def any_falls_back(name: str, eps: object, input: Tensor, *others: Tensor | None) -> bool:
    tensors = [input, *(tensor for tensor in others if tensor is not None)]
    return any(falls_back(name, tensor) for tensor in tensors) or eps_falls_back(name, eps)


def alike(options: Options, shared: Sequence[int], per_sample: Sequence[int]) -> Options:
    """If either parameter has the rank of ``per_sample``, gives that shape to both.

    One that is repeated becomes float32, so that its gradient is rounded only once.
    """
    parameters = [options.weight, options.bias]
    if len(shared) == len(per_sample) or all(
        p is None or p.dim() != len(per_sample) for p in parameters
    ):
        return options
    one = [1, *per_sample[1:]]

    def repeated(parameter: Tensor | None) -> Tensor | None:
        if parameter is None or not (has_shape(parameter, shared) or has_shape(parameter, one)):
            return parameter
        return widened(parameter).reshape(one).expand(per_sample)

    return Options(repeated(options.weight), repeated(options.bias), *options[2:])


def has_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(tensor.shape, shape, strict=False)
    return tensor.dim() == len(shape) and all(surely(own == size) for own, size in pairs)
