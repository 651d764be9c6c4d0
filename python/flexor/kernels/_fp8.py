"""Block-scaled FP8. These ops have no gradients."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._activation import plain_swiglu
from ._arguments import FLOATS, check, check_count
from ._library import aligned, launch
from ._movement import finalize_op, gather_scales, permute_op
from ._paths import choose
from ._routing import Routing, check_routing, size_obstacle

ScaleLayout = Literal["linear", "r128c4", "r8c4", "r8c16"]

BLOCK = 128
_E4M3 = (torch.float8_e4m3fn,)
_TILES = {"linear": (1, 1), "r128c4": (128, 4), "r8c4": (8, 4), "r8c16": (8, 16)}  # in the order of the C ABI


class Quantized(NamedTuple):
    """A matrix in which each 128 columns of a row share a scale."""

    data: Tensor
    """float8_e4m3fn [rows, width]."""
    scales: Tensor
    """float32 [width / 128, rows]."""


def quantize(x: Tensor) -> Quantized:
    """Quantises ``x`` [rows, width]. A block's scale is its largest magnitude over 448, and at least 2^-126."""
    check("x", x, ("rows", "width"))
    _check_width("x", x, BLOCK)
    return Quantized(*_quantize(x.detach()))


def dequantize(x: Quantized, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Multiplies each block by its scale."""
    _check(x)
    if dtype not in FLOATS:
        raise TypeError(f"`dtype` is {dtype}, and must be one of {FLOATS}")
    out: Tensor = _dequantize(*x, dtype)
    return out


def permute_fp8(x: Quantized, routing: Routing) -> Quantized:
    """:func:`permute` of the data and the scales. Padding rows have zeros for both."""
    _check(x)
    tokens, _ = check_routing(routing, x.data)
    check("x.data", x.data, (tokens, "width"), _E4M3)
    return Quantized(*_permute(*x, routing.index_map, routing.row_slots))


def swiglu_fp8(x: Quantized, *, gate_first: bool = True) -> Quantized:
    """:func:`swiglu`, computed in float32 and quantised anew."""
    _check(x, 2 * BLOCK)
    return Quantized(*_swiglu(*x, gate_first))


def finalize_fp8(x: Quantized, routing: Routing, *, weighted: bool = True) -> Quantized:
    """:func:`finalize`, computed in float32 and quantised anew."""
    _check(x)
    _, rows = check_routing(routing, x.data)
    check("x.data", x.data, (rows, "width"), _E4M3)
    weights = routing.weights.detach().float() if weighted else None
    return Quantized(*_finalize(*x, routing.index_map, routing.row_slots, weights))


def convert_scales(scales: Tensor, rows: int, columns: int, source: ScaleLayout, target: ScaleLayout) -> Tensor:
    """Converts a flat ``rows`` x ``columns`` matrix of one-byte scales between any two layouts.

    A tiled layout pads the matrix to whole tiles, with zeros.
    """
    for name, layout in (("source", source), ("target", target)):
        if not isinstance(layout, str) or layout not in _TILES:
            raise ValueError(f"`{name}` is {layout!r}, and must be one of {list(_TILES)}")
    if rows != 0:
        check_count("rows", rows, 1 << 30)
    check_count("columns", columns, 1 << 30)
    bytes_ = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)
    check("scales", scales, (_layout_size(source, rows, columns),), bytes_)
    out: Tensor = _convert(scales.view(torch.uint8), rows, columns, source, target)
    return out.view(scales.dtype)


def block_scales(blocks: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The scale of each block, whose elements lie along ``dims``."""
    largest = blocks.abs().nan_to_num(0, torch.inf).amax(dims, keepdim=True)
    return (largest * (1 / 448)).clamp(min=2.0**-126)


def _check(x: Quantized, multiple: int = BLOCK) -> None:
    if not isinstance(x, Quantized):
        raise TypeError(f"`x` is a {type(x).__name__}, and must be a Quantized, such as `quantize` returns")
    check("x.data", x.data, ("rows", "width"), _E4M3)
    _check_width("x.data", x.data, multiple)
    check("x.scales", x.scales, (x.data.shape[1] // BLOCK, x.data.shape[0]), (torch.float32,), x.data)


def _check_width(name: str, x: Tensor, multiple: int) -> None:
    if x.shape[1] % multiple:
        raise ValueError(f"`{name}` has {x.shape[1]} columns: pad them to a multiple of {multiple}")


def _empty(like: Tensor, rows: int, width: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(rows, width, dtype=_E4M3[0]), like.new_empty(width // BLOCK, rows, dtype=torch.float32)


def _plain_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = torch.unflatten(x.float(), 1, (x.shape[1] // BLOCK, BLOCK))
    scales = block_scales(blocks, (2,))
    data, out_scales = _empty(x, *x.shape)
    return data.copy_((blocks * scales.reciprocal()).flatten(1)), out_scales.copy_(scales[..., 0].T)


def _plain_dequantize(data: Tensor, scales: Tensor) -> Tensor:
    return (torch.unflatten(data.float(), 1, (len(scales), BLOCK)) * scales.T[..., None]).flatten(1)


@torch.library.custom_op("flexor::quantize", mutates_args=())
def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    if choose("quantize", x) == "torch":
        return _plain_quantize(x)
    out = _empty(x, *x.shape)
    launch("quantize", aligned(x), *out)
    return out


@torch.library.custom_op("flexor::dequantize", mutates_args=())
def _dequantize(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    if choose("dequantize", out) == "torch":
        return out.copy_(_plain_dequantize(data, scales))
    launch("dequantize", aligned(data), scales.contiguous(), out)
    return out


@torch.library.custom_op("flexor::permute_fp8", mutates_args=())
def _permute(data: Tensor, scales: Tensor, index_map: Tensor, row_slots: Tensor) -> tuple[Tensor, Tensor]:
    top_k = index_map.shape[1]
    native = choose("permute_fp8", data, _E4M3, obstacle=size_obstacle(top_k)) != "torch"
    return permute_op(data, index_map, row_slots), gather_scales(scales, row_slots, top_k, native=native)


@torch.library.custom_op("flexor::swiglu_fp8", mutates_args=())
def _swiglu(data: Tensor, scales: Tensor, gate_first: bool) -> tuple[Tensor, Tensor]:
    if choose("swiglu_fp8", data, _E4M3) == "torch":
        return _plain_quantize(plain_swiglu(_plain_dequantize(data, scales), gate_first))
    out = _empty(data, data.shape[0], data.shape[1] // 2)
    launch("swiglu_fp8", aligned(data), scales.contiguous(), gate_first, *out)
    return out


@torch.library.custom_op("flexor::finalize_fp8", mutates_args=())
def _finalize(
    data: Tensor, scales: Tensor, index_map: Tensor, row_slots: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    if choose("finalize_fp8", data, _E4M3, obstacle=size_obstacle(index_map.shape[1])) == "torch":
        return _plain_quantize(finalize_op(_plain_dequantize(data, scales), index_map, row_slots, weights))
    out = _empty(data, index_map.shape[0], data.shape[1])
    weights = None if weights is None else weights.contiguous()
    launch("finalize_fp8", aligned(data), scales.contiguous(), index_map.contiguous(), weights, *out)
    return out


@torch.library.custom_op("flexor::convert_scales", mutates_args=())
def _convert(scales: Tensor, rows: int, columns: int, source: str, target: str) -> Tensor:
    out = scales.new_empty(_layout_size(target, rows, columns))
    if choose("convert_scales", scales, (torch.uint8,)) != "torch":
        codes = [list(_TILES).index(layout) for layout in (source, target)]
        launch("convert_scales", scales.contiguous(), rows, columns, *codes, out)
        return out

    # Stored, the axes are (tile row, tile column, row within the quarter, quarter, column within the tile).
    down, across, quarters, height, width = _tiling(source, rows, columns)
    matrix = scales.reshape(down, across, height // quarters, quarters, width).permute(0, 3, 2, 1, 4)
    matrix = matrix.reshape(down * height, across * width)[:rows, :columns]
    down, across, quarters, height, width = _tiling(target, rows, columns)
    matrix = pad(matrix, (0, across * width - columns, 0, down * height - rows))
    return out.copy_(matrix.reshape(down, quarters, height // quarters, across, width).permute(0, 3, 2, 1, 4).flatten())


def _tiling(layout: str, rows: int, columns: int) -> tuple[int, int, int, int, int]:
    height, width = _TILES[layout]
    return (rows + height - 1) // height, (columns + width - 1) // width, 4 if height == 128 else 1, height, width


def _layout_size(layout: str, rows: int, columns: int) -> int:
    down, across, _, height, width = _tiling(layout, rows, columns)
    return down * across * height * width


_quantize.register_fake(lambda x: _empty(x, *x.shape))
_dequantize.register_fake(lambda data, scales, dtype: data.new_empty(data.shape, dtype=dtype))
_permute.register_fake(lambda data, scales, index_map, row_slots: _empty(data, row_slots.shape[0], data.shape[1]))
_swiglu.register_fake(lambda data, *_: _empty(data, data.shape[0], data.shape[1] // 2))
_finalize.register_fake(lambda data, scales, index_map, *_: _empty(data, index_map.shape[0], data.shape[1]))
_convert.register_fake(lambda scales, rows, columns, _, target: scales.new_empty(_layout_size(target, rows, columns)))
