"""TensorFlow's stateless truncated normal, value for value."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import cast

import torch
from torch import Tensor

from torch_normops._fallback import device_falls_back
from torch_normops._fill import fill, is_dtensor
from torch_normops._library import ops
from torch_normops._philox import WORD_MASK, philox

__all__ = ["key_counter", "truncated_normal", "truncated_normal_"]

Integers = Sequence[int] | Tensor
Device = torch.device | str | int | None

_SEED_KEY = 0x02461E293EC8F720
_CANN_DTYPES = {0: torch.float32, 1: torch.float16, 11: torch.float64, 27: torch.bfloat16}


def key_counter(seed: Integers, device: Device = None) -> tuple[Tensor, Tensor]:
    """The key and counter that TensorFlow derives from two integers, as int64 bit patterns.

    >>> key_counter((1, 2))
    (tensor([-8033011296201900102]), tensor([                  0, -616074917663951349]))
    """
    halves = [(word >> shift) & WORD_MASK for word in _words("seed", seed, 2) for shift in (0, 32)]
    a, b, c, d = philox(_SEED_KEY, halves)
    key, counter = _as_tensor([a + (b << 32), 0, c + (d << 32)], device).split([1, 2])
    return key, counter


def truncated_normal(
    shape: Integers,
    seed: Integers | None = None,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    key: int | Integers | None = None,
    counter: int | Integers | None = None,
    dtype: torch.dtype | int | None = None,
    device: Device = None,
) -> Tensor:
    """``tf.random.stateless_truncated_normal``: normal values within two ``std`` of ``mean``.

    Pass either ``seed``, or both ``key`` and ``counter``. A counter that is one integer has 128
    bits. ``dtype`` also takes the Ascend CANN codes 0, 1, 11 and 27. The result lies on
    ``device``, or else where a tensor ``key`` does, or else on the default device.

    >>> truncated_normal([3], key=0, counter=0)
    tensor([-1.3544,  0.7045,  0.0367])
    """
    if device is None:
        device = key.device if isinstance(key, Tensor) else torch.get_default_device()
    device = torch.device(device)
    source = _source_device("truncated_normal", device)

    if seed is not None and key is None and counter is None:
        key, counter = key_counter(seed, source)
    elif seed is None and key is not None and counter is not None:
        key, counter = _operand("key", key, 1, source), _operand("counter", counter, 2, source)
    else:
        raise ValueError("truncated_normal: pass either seed, or both key and counter")
    output: Tensor = ops.stateless_truncated_normal.default(
        _as_list("shape", shape), key, counter, 1, _torch_dtype(dtype), mean=mean, std=std
    )
    return output.to(device)


def truncated_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    seed: Integers | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Fills a tensor or parameter in logical order, and returns it.

    Without a seed, one is drawn from ``generator`` or PyTorch's default one. Values are cut at two
    ``std`` from ``mean``, whereas ``torch.nn.init.trunc_normal_`` cuts at absolute bounds.

    A DTensor gets the values that the whole tensor would, however it is sharded. That takes no
    communication with a seed. Without one, the first rank's draw is broadcast.

    >>> truncated_normal_(torch.empty(2), std=0.02, seed=(1, 2)).abs().max() < 0.04
    tensor(True)
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"truncated_normal_: tensor must be a Tensor, but got {type(tensor).__name__}"
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError("truncated_normal_: tensor must be dense, but got a sparse or nested one")
    source = _source_device("truncated_normal_", tensor.device)
    if seed is None:
        key, counter = queue_copy(_draw_words(tensor, generator), source).split([1, 2])
    elif generator is None:
        key, counter = key_counter(seed, source)
    else:
        raise ValueError("truncated_normal_: pass either seed or generator, but got both")

    def stream(shape: Sequence[int], offset: int) -> Tensor:
        return ops.stateless_truncated_normal.default(
            shape, key, counter, 1, tensor.dtype, mean=mean, std=std, offset=offset
        )

    fill(tensor, stream)
    return tensor


def _source_device(function: str, device: torch.device) -> torch.device:
    """PyTorch has no such stream to fall back to, so other devices get a copy of the CPU's."""
    return torch.device("cpu") if device_falls_back(function, device) else device


def _draw_words(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    """A random key and counter for a tensor. They are never read here, so they can be traced."""
    if tensor.is_meta:  # as with PyTorch's own initializers, the generator does not advance
        return torch.empty(3, dtype=torch.int64, device="meta")
    if tensor.is_cuda and _is_capturing():
        # A draw on the host would be recorded as a constant, and repeated by every replay.
        if generator is not None and generator.device.type != "cuda":
            raise ValueError(
                "truncated_normal_: while a CUDA graph is captured, generator must be a CUDA one, "
                f"but is on {generator.device}"
            )
        words = torch.randint(2**63 - 1, (3,), generator=generator, device=tensor.device)
    elif generator is None:
        words = torch.randint(2**63 - 1, (3,), device="cpu")
    else:
        words = torch.randint(2**63 - 1, (3,), generator=generator, device=generator.device)
    if is_dtensor(tensor):
        from torch_normops._dtensor.shards import from_first_rank

        return from_first_rank(words, tensor)
    return words


def _is_capturing() -> bool:
    return (
        not torch.compiler.is_compiling()
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def _torch_dtype(dtype: torch.dtype | int | None) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in _CANN_DTYPES:
        raise ValueError(
            f"dtype must be a torch.dtype or one of the codes {_CANN_DTYPES}, but got {dtype!r}"
        )
    return _CANN_DTYPES[dtype]


def _as_list(name: str, values: Integers) -> list[int]:
    if not isinstance(values, Tensor):
        try:
            return list(values)
        except TypeError:
            raise TypeError(f"{name} must be a sequence of integers, but got {values!r}") from None
    if values.dim() != 1 or values.dtype not in (torch.int32, torch.int64, torch.uint64):
        raise TypeError(
            f"{name} must be a 1-D tensor of 32-bit or 64-bit integers, "
            f"but got {values.dtype} of shape {list(values.shape)}"
        )
    return values.tolist()


def _words(name: str, values: Integers, count: int) -> list[int]:
    """Checks ``count`` integers of 64 bits each, signed or unsigned."""
    items = _as_list(name, values)
    try:
        words = [operator.index(item) for item in items]
    except TypeError:
        raise TypeError(f"{name} must hold integers, but got {items}") from None
    if len(words) != count or not all(-(2**63) <= word < 2**64 for word in words):
        raise ValueError(f"{name} must be {count} integer(s) of 64 bits each, but got {words}")
    return words


def _as_tensor(words: list[int], device: Device) -> Tensor:
    signed = [(word + 2**63) % 2**64 - 2**63 for word in words]
    device = torch.device(torch.get_default_device() if device is None else device)
    if device.type != "cuda":
        return torch.tensor(signed, dtype=torch.int64, device=device)
    if torch.compiler.is_compiling() or _is_capturing():
        # A CUDA graph cannot hold a copy from memory that is about to be freed.
        return torch.cat(
            [torch.full([1], word, dtype=torch.int64, device=device) for word in signed]
        )
    return queue_copy(torch.tensor(signed, dtype=torch.int64, device="cpu"), device)


def queue_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A blocking copy to a GPU would wait for all that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _operand(name: str, value: int | Integers, count: int, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, Integral):
        number = int(value)
        value = [number] if count == 1 else [number % 2**64, number >> 64]
    return _as_tensor(_words(name, cast(Integers, value), count), device)
