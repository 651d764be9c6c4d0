"""A layer's products in block-scaled FP8: simulated in plain PyTorch, which defines them, and on Hopper.

Both operands are rounded to E4M3, with one scale for each 128 elements of the dimension that is summed over. Sums are
in float32. One operand of each product is *in blocks*: it also shares its scale among 128 of the other dimension. That
is the weight, so that both passes see the same values, or in a weight's gradient the forward pass's input. A gradient
never is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._fp8 import BLOCK, block_scales
from ._library import Panels, launch
from ._movement import gather_scales
from ._products import GEMM_ALIGN, TorchProducts

# The product quantises an expert's weights itself up to this many. A larger expert would fill the card with that work
# alone, which the separate kernel does faster.
_FUSED_WEIGHTS = 1 << 22
# From this many slots a token, a product gathers the quantised tokens itself, and no sorted copy of them is stored.
_GATHERED_TOP_K = 4


class TokenRows(Panels):
    """Rows that a product gathers: the tokens in E4M3 [tokens, width], and each row's scales [width / 128, rows]."""


class Operands(NamedTuple):
    """A matrix, quantised for sums along its rows, along its columns, or both. What was not asked for is empty."""

    by_rows: Panels
    by_columns: Panels

    def wanted(self) -> list[Panels | None]:
        return [panels if panels.data.shape[0] else None for panels in self]


class Projection(NamedTuple):
    """What a product of the forward pass gives."""

    out: Tensor
    weights: Panels
    """For the backward pass, or empty."""
    activation: Panels | None


class QuantizedGradients(NamedTuple):
    """What the activation's backward pass gives."""

    preactivation: Operands
    activation: Panels
    """By columns, in blocks."""
    shares: Tensor
    bias: Tensor | None


@dataclass
class SimulatedFp8:
    """Each ``mm`` has an ``out``, which keeps autocast away from it. The crate describes the panels' layout."""

    plain: TorchProducts

    def quantize_weights(self, stack: Tensor, *, by_rows: bool, by_columns: bool) -> Operands:
        def panels(matrices: Tensor, wanted: bool) -> Panels:
            out = new_weight_panels(matrices, wanted)
            count = _blocks(matrices.shape[2])
            for expert, matrix in enumerate(matrices if wanted else ()):
                places = slice(expert * count, (expert + 1) * count)
                out.data[places], out.scales[places] = to_panels(matrix, BLOCK)
            return out

        return Operands(panels(stack, by_rows), panels(stack.mT, by_columns))

    def weights_for(self, stack: Tensor, *, forward: bool, backward: bool) -> tuple[Panels, Panels]:
        """For the forward pass, which sums over a matrix's inputs, and for the backward pass, over its outputs."""
        if self.plain.form.transposed:
            return self.quantize_weights(stack, by_rows=backward, by_columns=forward)[::-1]
        return self.quantize_weights(stack, by_rows=forward, by_columns=backward)

    def quantize(
        self, x: Tensor, *, tokens: bool, by_rows: bool, by_columns: bool, in_blocks: bool = False
    ) -> Operands:
        """The sorted buffer ``x``, or the permutation of these ``tokens``. ``in_blocks`` applies to the columns."""
        rows = self.plain.permute(x) if tokens else x
        columns = self._new_columns(x, x.shape[1], by_columns)
        if by_columns:
            for span, places in zip(self.plain.spans(), self.places(), strict=True):
                columns.data[places], columns.scales[places] = to_panels(rows[span].T, BLOCK if in_blocks else 1)
        return Operands(to_panels(rows, 1) if by_rows else self._new_rows(x, 0), columns)

    def quantize_tokens(self, x: Tensor, *, by_columns: bool) -> Operands:
        """Quantises the permuted tokens for ``project`` or ``forward``, and if asked for ``weight_gradient``."""
        return self.quantize(x, tokens=True, by_rows=True, by_columns=by_columns)

    def project(self, rows: Panels, weights: Panels, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """``rows @ weights[expert].T + bias[expert]``."""
        count = len(rows.data)
        matrix = from_panels(rows, slice(count))
        out = matrix.new_zeros(len(matrix), weights.data.shape[1])
        for expert, span in enumerate(self.plain.spans()):
            own = from_panels(weights, slice(expert * count, (expert + 1) * count))
            torch.mm(matrix[span], own.T, out=out[span])
            if bias is not None:
                out[span] += bias[expert]
        return out.to(dtype)

    def forward(
        self, rows: Panels, stack: Tensor, bias: Tensor | None, dtype: torch.dtype, *, keep: bool, activate: bool
    ) -> Projection:
        """Quantises the weights, also for the backward pass if ``keep``, projects, and may apply the activation."""
        weights, kept = self.weights_for(stack, forward=True, backward=keep)
        out = self.project(rows, weights, bias, dtype)
        return Projection(out, kept, self.activate(out) if activate else None)

    def weight_gradient(self, left: Panels, right: Panels, dtype: torch.dtype, *, right_in_blocks: bool) -> Tensor:
        """``left.T @ right`` for each expert, of two sorted buffers by columns."""
        out = left.scales.new_empty(self._experts, left.data.shape[1], right.data.shape[1])
        for places, matrix in zip(self.places(), out, strict=True):
            torch.mm(from_panels(left, places), from_panels(right, places).T, out=matrix)
        return out.to(dtype)

    def activate(self, preactivation: Tensor) -> Panels:
        """The activation times the row's weight, by rows."""
        activation = preactivation.new_empty(len(preactivation), preactivation.shape[1] // 2)
        self.plain.apply_activation(preactivation, activation)
        return to_panels(activation, 1)

    def differentiate(self, grad: Tensor, preactivation: Tensor, *, has_bias: bool) -> QuantizedGradients:
        """``grad`` is the activation's gradient."""
        gradient, activation, shares = out = self.plain.new_gradients(grad, grad.shape[1])
        self.plain.differentiate_activation(grad, preactivation, out)
        columns = self.quantize(activation, tokens=False, by_rows=False, by_columns=True, in_blocks=True).by_columns
        both = self.quantize(gradient, tokens=False, by_rows=True, by_columns=True)
        return QuantizedGradients(both, columns, shares, self.plain.bias_gradient(gradient) if has_bias else None)

    def places(self) -> list[slice]:
        """Each expert's panels in a sorted buffer by columns."""
        spans = self.plain.spans()
        firsts = [_sorted_panel_count(span.start, expert) for expert, span in enumerate(spans)]
        return [
            slice(first, first + _blocks(span.stop - span.start)) for first, span in zip(firsts, spans, strict=True)
        ]

    def _new_rows(self, like: Tensor, width: int) -> Panels:
        return _new_panels(like, _blocks(width), self.plain.row_slots.shape[0])

    def _new_columns(self, like: Tensor, width: int, wanted: bool = True) -> Panels:
        return _new_panels(
            like, _sorted_panel_count(self.plain.row_slots.shape[0], self._experts) if wanted else 0, width
        )

    @property
    def _experts(self) -> int:
        return self.plain.offsets.shape[0] - 1


class HopperFp8(SimulatedFp8):
    """Our kernels, which quantise as they gather the tokens and as they apply the activation."""

    def quantize_weights(self, stack: Tensor, *, by_rows: bool, by_columns: bool) -> Operands:
        out = Operands(new_weight_panels(stack, by_rows), new_weight_panels(stack.mT, by_columns))
        launch("weight_panels", stack, *out.wanted())
        return out

    def quantize(
        self, x: Tensor, *, tokens: bool, by_rows: bool, by_columns: bool, in_blocks: bool = False
    ) -> Operands:
        width = x.shape[1]
        out = Operands(self._new_rows(x, width if by_rows else 0), self._new_columns(x, width, by_columns))
        row_slots = self.plain.row_slots if tokens else None
        if by_rows or by_columns:
            launch("sorted_panels", x, row_slots, self.plain.offsets, self.plain.top_k, in_blocks, *out.wanted())
        return out

    def quantize_tokens(self, x: Tensor, *, by_columns: bool) -> Operands:
        tokens, width = x.shape
        if self.plain.top_k < _GATHERED_TOP_K or width % BLOCK:
            return super().quantize_tokens(x, by_columns=by_columns)
        columns = self.quantize(x, tokens=True, by_rows=False, by_columns=by_columns).by_columns
        data = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(width // BLOCK, tokens, dtype=torch.float32)
        launch("quantize", x, data, scales)
        row_scales = gather_scales(scales, self.plain.row_slots, self.plain.top_k, native=True)
        return Operands(TokenRows(data, row_scales), columns)

    def project(self, rows: Panels, weights: Panels, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = rows.data.new_empty(rows.scales.shape[1], weights.data.shape[1], dtype=dtype)
        launch("grouped_gemm_fp8", rows, *self._slots(rows), weights, bias, *self.plain.schedule(), out)
        return out

    def forward(
        self, rows: Panels, stack: Tensor, bias: Tensor | None, dtype: torch.dtype, *, keep: bool, activate: bool
    ) -> Projection:
        """Runs as one kernel where it can. Separate kernels take the other parts."""
        plain = self.plain
        matrices = stack.mT if plain.form.transposed else stack
        quantizes = stack.dtype == dtype and stack.shape[1] * stack.shape[2] <= _FUSED_WEIGHTS
        if quantizes:
            weights = new_weight_panels(matrices, True)
            kept = new_weight_panels(matrices.mT, keep)
        else:
            weights, kept = self.weights_for(stack, forward=True, backward=keep)
        width = matrices.shape[1]
        out = stack.new_empty(plain.row_slots.shape[0], width, dtype=dtype)
        activates = activate and not plain.form.interleaved and width % (2 * BLOCK) == 0
        activation = self._new_rows(out, width // 2) if activates else None
        inputs = stack if quantizes else None, bias, plain.row_weights if activates else None
        settings = plain.offsets, torch.empty_like(plain.offsets), plain.encoded_form
        outputs = weights, kept if quantizes and keep else None, out, activation
        launch("grouped_forward_fp8", rows, *self._slots(rows), *inputs, *settings, *outputs)
        return Projection(out, kept, self.activate(out) if activate and not activates else activation)

    def weight_gradient(self, left: Panels, right: Panels, dtype: torch.dtype, *, right_in_blocks: bool) -> Tensor:
        out = left.data.new_empty(self._experts, left.data.shape[1], right.data.shape[1], dtype=dtype)
        rows = self.plain.row_slots.shape[0]
        launch("grouped_weight_gradient_fp8", left, right, *self.plain.schedule(), rows, right_in_blocks, out)
        return out

    def activate(self, preactivation: Tensor) -> Panels:
        plain = self.plain
        out = self._new_rows(preactivation, preactivation.shape[1] // 2)
        launch("swiglu_panels", preactivation, plain.row_weights, plain.offsets, plain.encoded_form, out)
        return out

    def differentiate(self, grad: Tensor, preactivation: Tensor, *, has_bias: bool) -> QuantizedGradients:
        plain = self.plain
        rows, inner = grad.shape
        if has_bias or plain.form.interleaved or inner % BLOCK:  # these go through memory in 16 bits first
            return super().differentiate(grad, preactivation, has_bias=has_bias)
        both = Operands(self._new_rows(grad, 2 * inner), self._new_columns(grad, 2 * inner))
        activation = self._new_columns(grad, inner)
        shares = plain.row_weights.new_empty(rows, inner // BLOCK)
        settings = plain.row_weights, plain.offsets, plain.encoded_form
        launch("swiglu_backward_panels", grad, preactivation, *settings, *both, activation, shares)
        return QuantizedGradients(both, activation, shares, None)

    def _slots(self, rows: Panels) -> tuple[Tensor | None, int]:
        """A product's ``row_slots`` and ``top_k``."""
        return self.plain.row_slots if isinstance(rows, TokenRows) else None, self.plain.top_k


def new_weight_panels(stack: Tensor, wanted: bool) -> Panels:
    """Allocates panels for these matrices by rows. They are empty unless ``wanted``."""
    experts, height, width = stack.shape
    return _new_panels(stack, experts * _blocks(width) if wanted else 0, height)


def to_panels(matrix: Tensor, height: int) -> Panels:
    """Quantises by rows, in blocks of ``height`` x 128. The last blocks may be smaller."""
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % height))
    count = padded.shape[1] // BLOCK
    blocks = padded.reshape(len(padded) // height, height, count, BLOCK)
    scales = block_scales(blocks, (1, 3))
    data = (blocks * scales.reciprocal()).to(torch.float8_e4m3fn).flatten(0, 1)
    scales = scales.expand(-1, height, -1, -1).reshape(len(padded), count)
    return Panels(data[:rows].transpose(0, 1).contiguous(), scales[:rows].T.contiguous())


def from_panels(panels: Panels, which: slice) -> Tensor:
    """Dequantises those panels to float32, side by side."""
    return (panels.data[which].float() * panels.scales[which, :, None]).transpose(0, 1).flatten(1)


def _new_panels(like: Tensor, count: int, lines: int) -> Panels:
    data = like.new_empty(count, lines, BLOCK, dtype=torch.float8_e4m3fn)
    return Panels(data, like.new_empty(count, lines, dtype=torch.float32))


def _blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _sorted_panel_count(rows: int, experts: int) -> int:
    return (rows // GEMM_ALIGN + experts) // 2  # as in the crate
