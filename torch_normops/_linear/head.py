"""The loops over chunks of positions. The products are PyTorch's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_normops._library import ops
from torch_normops._linear.sums import Sums, block_rows
from torch_normops._logits import LineResults

# For a chunk of the logits and the low bytes of a 16-bit weight's gradient together. Blocks and
# per-position values bring it to less than 256 MB.
SCRATCH_BYTES = 208 << 20
# Every chunk goes over all of that gradient, so a larger one gets chunks of this share of it.
_LEAST_SHARE = 0.4


class Chunk(NamedTuple):
    rows: slice | Tensor
    input: Tensor
    target: Tensor


class Gradients(NamedTuple):
    """Each is to be multiplied by ``unit``, which is 0 with no targets. An unwanted one is None."""

    input: Sums | None
    weight: Sums | None
    bias: Tensor | None
    unit: Tensor


@dataclass(frozen=True)
class Head:
    """One call's arguments."""

    input: Tensor  # [positions, width]
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    temperature: float
    softcap: float | None
    ignore_index: int
    entropy: bool
    total: bool
    weight: Tensor | None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.input.dtype, torch.float32)

    def no_results(self) -> list[Any]:
        """What ignored positions get."""
        wanted = True, True, self.entropy, self.total
        return [
            self.input.new_zeros(self.target.shape, dtype=self.wide) if w else None for w in wanted
        ]

    def no_gradients(self, wanted: Sequence[bool]) -> Gradients:
        classes = self.linear_weight.size(0)
        return Gradients(
            Sums.zeros_for(self.input) if wanted[0] else None,
            Sums.zeros_for(self.linear_weight) if wanted[1] else None,
            self.input.new_zeros(classes, dtype=self.wide) if wanted[2] else None,
            self.input.new_ones((), dtype=self.wide),
        )

    def forward(self) -> list[Any]:
        results = self.no_results()
        for _ in self._measured(self._chunk_rows(0), results):
            pass
        return results

    def backward(self, grads: Sequence[Any], wanted: Sequence[bool]) -> tuple[list[Any], Gradients]:
        """The results too, so that a loss whose ``grads`` are known needs no forward pass."""
        results, gradients = self.no_results(), self.no_gradients(wanted)
        low = None if gradients.weight is None else gradients.weight.low
        size = self._chunk_rows(0 if low is None else low.nbytes)
        grads = self._with_total_in_logsumexp(grads)
        if self.input.dtype == torch.float16:
            gradients.unit.copy_(self._least_safe_unit(grads, size))
            grads = [grad if grad is None else grad / gradients.unit for grad in grads]
        for chunk, logits, lines in self._measured(size, results):
            own = [grad if grad is None else grad[chunk.rows] for grad in grads]
            self._add_gradients(gradients, chunk, logits, lines, own)
        gradients.unit.mul_((self.target != self.ignore_index).any())
        return results, gradients

    def measure(self, logits: Tensor, target: Tensor) -> LineResults:
        return LineResults(
            *ops.log_probs.default(
                logits, target, [1], *self._scaling, self.entropy, self.total, self.weight
            )
        )

    def all_weights(self) -> Tensor | int:
        if self.weight is None:
            return self.linear_weight.size(0)
        return self.weight.sum(dtype=self.wide)

    @property
    def _scaling(self) -> tuple[float, float | None, int]:
        return self.temperature, self.softcap, self.ignore_index

    def _chunk_rows(self, low_bytes: int) -> int:
        room = max(SCRATCH_BYTES - low_bytes, int(low_bytes * _LEAST_SHARE))
        classes, width = self.linear_weight.shape
        # A chunk of the input, and its gradient in several forms, count too.
        rows = max(room // max(classes * self.input.element_size(), 48 * width, 1), 1)
        return rows // 32 * 32 or rows  # whole tiles for the products

    def _chunks(self, size: int) -> Iterator[Chunk]:
        is_ignored = self.target == self.ignore_index
        if self.input.is_cpu:
            for rows in (~is_ignored).nonzero().squeeze(1).split(size):
                if len(rows):
                    yield Chunk(rows, self.input[rows], self.target[rows])
            return
        # Leaving them out would make the host wait. They are zeroed, since they may hold NaN.
        for first in range(0, len(self.target), size):
            run = slice(first, first + size)
            yield Chunk(
                run, self.input[run].masked_fill(is_ignored[run, None], 0), self.target[run]
            )

    def _measured(
        self, size: int, results: Sequence[Any]
    ) -> Iterator[tuple[Chunk, Tensor, LineResults]]:
        """Each chunk with its logits, which the next one overwrites. It fills in the results."""
        room = self.input.new_empty(min(size, len(self.target)), self.linear_weight.size(0))
        for chunk in self._chunks(size):
            logits = room[: len(chunk.target)]
            if self.linear_bias is None:
                torch.mm(chunk.input, self.linear_weight.t(), out=logits)
            else:
                torch.addmm(self.linear_bias, chunk.input, self.linear_weight.t(), out=logits)
            lines = self.measure(logits, chunk.target)
            for result, part in zip(results, lines, strict=False):
                if result is not None:
                    result[chunk.rows] = part
            yield chunk, logits, lines

    def _add_gradients(
        self,
        gradients: Gradients,
        chunk: Chunk,
        logits: Tensor,
        lines: LineResults,
        grads: Sequence[Any],
    ) -> None:
        """By blocks of classes, so that the logits' gradient is never as large as they are."""
        to_input = torch.zeros_like(chunk.input, dtype=self.wide)
        if logits.element_size() == 2 and logits.size(1) > 0:
            self._move_targets_out(gradients, to_input, chunk, logits, lines, grads)
        step = block_rows(logits, max(chunk.input.shape))
        for first in range(0, logits.size(1), step):
            block = slice(first, first + step)
            weight = None if self.weight is None or grads[3] is None else self.weight[block]
            grad = ops._log_probs_backward.default(
                *grads,
                logits[:, block],
                chunk.target,
                [1],
                *self._scaling,
                weight,
                lines.entropy,
                lines.maximum,
                lines.log_sum,
                first,
            )
            if gradients.input is not None:
                to_input += grad @ self.linear_weight[block]
            if gradients.weight is not None:
                gradients.weight.add_product(block, grad.t(), chunk.input)
            if gradients.bias is not None:
                gradients.bias[block] += grad.sum(0, dtype=self.wide)
        if gradients.input is not None:
            gradients.input.add(chunk.rows, to_input)

    def _move_targets_out(
        self,
        gradients: Gradients,
        to_input: Tensor,
        chunk: Chunk,
        logits: Tensor,
        lines: LineResults,
        grads: Sequence[Any],
    ) -> None:
        """Adds each target's term, the largest of its line, in float32, and masks its logit.

        Left in the products, it would be rounded twice before the gradient itself is.
        """
        classes = chunk.target.clamp(0, logits.size(1) - 1)
        is_here = ((classes == chunk.target) & (chunk.target != self.ignore_index)).unsqueeze(1)
        # On the CPU, `scatter_` would copy 16-bit logits to float32.
        places = torch.arange(len(classes), device=classes.device), classes
        picked = logits[places].unsqueeze(1)
        logits[places] = picked.masked_fill(is_here, -math.inf).squeeze(1)
        of_total = grads[3]
        if of_total is not None and self.weight is not None:
            of_total = of_total * self.weight[classes].float()
        grad = ops._log_probs_backward.default(
            *grads[:3],
            of_total,
            torch.where(is_here, picked.float(), -math.inf),
            torch.zeros_like(classes),
            [1],
            *(self.temperature, self.softcap, -1, None),
            *(lines.entropy, lines.maximum, lines.log_sum),
        )
        to_input += grad * self.linear_weight[classes]
        if gradients.weight is not None:
            gradients.weight.add(classes, _sums_by_class(grad * chunk.input, classes))
        if gradients.bias is not None:
            gradients.bias[classes] += _sums_by_class(grad, classes).squeeze(1)

    def _with_total_in_logsumexp(self, grads: Sequence[Any]) -> list[Any]:
        log_prob, logsumexp, entropy, total = grads
        if total is not None:
            share = -total * self.all_weights()
            logsumexp = share if logsumexp is None else logsumexp + share
        return [log_prob, logsumexp, entropy, total]

    def _least_safe_unit(self, grads: Sequence[Any], size: int) -> Tensor:
        """The power of two in whose units no product can overflow float16, and least underflows.

        A loss may be scaled only after these gradients are taken, too late to lift small ones.
        """
        classes = self.linear_weight.size(0)
        weights = classes if self.weight is None else self.weight.abs().sum(dtype=self.wide)
        reaches = 2, 1, 2 * math.log(classes + 1), weights
        # No line's gradient at the logits sums to more than this, in magnitude.
        bounds: Any = sum(g.abs() * r for g, r in zip(grads, reaches, strict=True) if g is not None)
        bounds = (bounds / self.temperature).masked_fill(self.target == self.ignore_index, 0)
        largest = bounds.new_zeros(())
        if self.input.numel() and self.linear_weight.numel():
            low, high = ops.aminmax.default(self.linear_weight)
            largest = bounds.max() * torch.maximum(-low, high).clamp_min(1)
            for chunk in self._chunks(size):
                largest = largest.maximum((bounds[chunk.rows] @ chunk.input.abs().float()).max())
        unit = (largest / 2**15).log2().ceil().clamp(-100, 100).exp2()
        return torch.where(largest.isfinite(), unit, 1)


def _sums_by_class(rows: Tensor, classes: Tensor) -> Tensor:
    """For each row, the sum of all with its class. No other scatter has one order on any device."""
    slots = torch.searchsorted(classes.sort().values, classes)
    return torch.ops.aten.embedding_dense_backward(rows, slots, len(slots), -1, False)[slots]
