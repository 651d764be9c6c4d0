//! Block-scaled FP8: E4M3 data `[rows, width]`, with f32 scales `[width / FP8_BLOCK, rows]`.

use super::activation::{gate_column, halved};
use super::{Named, segments, slot_shape};
use crate::DType::{E4m3, F32, U8};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Grid, MAX_SIZE, arguments};
use crate::{DType, Result, Stream, Tensor};

/// The columns that share a scale.
pub const FP8_BLOCK: usize = 128;

/// Quantises `x`. A block's scale is its largest magnitude over 448, and at least 2^-126.
pub fn quantize(stream: &Stream, x: &Tensor, out: &Tensor, out_scales: &Tensor) -> Result<()> {
    let [rows, width] = stream.shape("x", x, DType::HALVES)?;
    require_blocks("x", x)?;
    expect_quantized(stream, ("out", out), ("out_scales", out_scales), [rows, width])?;
    let grid = Grid::of_warps("x", segments(rows, width, 16));
    // SAFETY: the shapes and alignments are checked above.
    unsafe { stream.launch(kernel!("quantize", T = x.dtype), grid, arguments![x, out, out_scales, rows, width]) }
}

/// Multiplies each block of `x` by its scale.
pub fn dequantize(stream: &Stream, x: &Tensor, scales: &Tensor, out: &Tensor) -> Result<()> {
    let [rows, width] = stream.shape("out", out, DType::HALVES)?;
    expect_quantized(stream, ("x", x), ("scales", scales), [rows, width])?;
    out.require_aligned("out")?;
    let grid = Grid::of_warps("x", segments(rows, width, 8));
    // SAFETY: the shapes and alignments are checked above.
    unsafe { stream.launch(kernel!("dequantize", T = out.dtype), grid, arguments![x, scales, out, rows, width]) }
}

/// [`swiglu`](super::swiglu) on quantised data, computed in f32 and quantised anew.
pub fn swiglu_fp8(
    stream: &Stream,
    x: &Tensor,
    scales: &Tensor,
    gate_first: bool,
    out: &Tensor,
    out_scales: &Tensor,
) -> Result<()> {
    let [rows, width] = halved(stream, "x", x, &[E4m3])?;
    expect_quantized(stream, ("x", x), ("scales", scales), [rows, 2 * width])?;
    expect_quantized(stream, ("out", out), ("out_scales", out_scales), [rows, width])?;
    let grid = Grid::of_warps("x", segments(rows, width, 16));
    let gate = gate_column(gate_first, width);
    // SAFETY: the shapes and alignments are checked above.
    unsafe { stream.launch(kernel!("swiglu_fp8"), grid, arguments![x, scales, out, out_scales, rows, width, gate]) }
}

/// [`finalize`](super::finalize) on quantised data, computed in f32 and quantised anew.
pub fn finalize_fp8(
    stream: &Stream,
    x: &Tensor,
    scales: &Tensor,
    index_map: &Tensor,
    weights: Option<&Tensor>,
    out: &Tensor,
    out_scales: &Tensor,
) -> Result<()> {
    let [tokens, top_k] = slot_shape(stream, "index_map", index_map)?;
    let [rows, width] = stream.shape("x", x, &[E4m3])?;
    expect_quantized(stream, ("x", x), ("scales", scales), [rows, width])?;
    stream.expect("weights", weights, F32, [tokens, top_k])?;
    expect_quantized(stream, ("out", out), ("out_scales", out_scales), [tokens, width])?;
    let kernel = kernel!("finalize_fp8", TOP_K = top_k);
    let grid = Grid::of_warps("out", segments(tokens, width, 16));
    // SAFETY: the shapes and alignments are checked above.
    unsafe {
        stream.launch(kernel, grid, arguments![x, scales, index_map, weights, out, out_scales, tokens, rows, width])
    }
}

/// How a matrix of one-byte scales is stored. Tiles follow each other row-major, and pad the matrix with zeros.
/// The numbers are those of the C ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// Row-major.
    Linear = 0,
    /// Tiles of 128 x 4, with (r, c) at `((r % 32) * 4 + r / 32) * 4 + c`.
    R128c4 = 1,
    /// Row-major tiles of 8 x 4.
    R8c4 = 2,
    /// Row-major tiles of 8 x 16.
    R8c16 = 3,
}

impl ScaleLayout {
    pub(crate) const ALL: [Self; 4] = [Self::Linear, Self::R128c4, Self::R8c4, Self::R8c16];

    /// The bytes that a matrix takes in this layout.
    pub fn size(self, rows: usize, columns: usize) -> usize {
        let [height, width] = self.tile();
        rows.div_ceil(height).saturating_mul(columns.div_ceil(width)).saturating_mul(height * width)
    }

    fn tile(self) -> [usize; 2] {
        [[1, 1], [128, 4], [8, 4], [8, 16]][self as usize]
    }
}

/// Converts `rows` x `columns` scales between any two layouts. Both tensors are flat u8 of [`ScaleLayout::size`].
pub fn convert_scales(
    stream: &Stream,
    scales: &Tensor,
    rows: usize,
    columns: usize,
    source: ScaleLayout,
    target: ScaleLayout,
    out: &Tensor,
) -> Result<()> {
    require!(rows.max(columns) <= MAX_SIZE, "rows", "and `columns` are {rows} and {columns}: keep both within 2^30");
    let size = target.size(rows, columns);
    stream.expect("scales", scales, U8, [source.size(rows, columns)])?;
    stream.expect("out", out, U8, [size])?;
    let from = source.tile();
    let to = target.tile();
    let kernel =
        kernel!("convert_scales", FROM_ROWS = from[0], FROM_COLUMNS = from[1], TO_ROWS = to[0], TO_COLUMNS = to[1]);
    // SAFETY: the sizes are checked above.
    unsafe {
        stream.launch(kernel, Grid::of_warps("out", size.div_ceil(32)), arguments![scales, out, rows, columns, size])
    }
}

fn expect_quantized(stream: &Stream, data: Named, scales: Named, [rows, width]: [usize; 2]) -> Result<()> {
    stream.expect(data.0, data.1, E4m3, [rows, width])?;
    require_blocks(data.0, data.1)?;
    stream.expect(scales.0, scales.1, F32, [width / FP8_BLOCK, rows])
}

fn require_blocks(name: &'static str, matrix: &Tensor) -> Result<()> {
    let width = matrix.shape()[1];
    require!(width.is_multiple_of(FP8_BLOCK), name, "has {width} columns: pad them to a multiple of {FP8_BLOCK}");
    matrix.require_aligned(name)
}
