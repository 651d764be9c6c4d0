//! Moving tokens into a sorted buffer and back.

use super::{lane_width, segments, slot_shape};
use crate::DType::{Bf16, E4m3, F16, F32, I32};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Grid, arguments};
use crate::{DType, Result, Stream, Tensor};

/// Copies each token of `x` `[tokens, width]` to its rows of `out` `[rows, width]`, and zeroes the padding rows.
///
/// It also takes E4M3, whose scales [`gather_scales`] moves. Its backward pass is [`finalize`] without weights.
pub fn permute(stream: &Stream, x: &Tensor, index_map: &Tensor, row_slots: &Tensor, out: &Tensor) -> Result<()> {
    let [tokens, top_k] = slot_shape(stream, "index_map", index_map)?;
    let [rows] = stream.shape("row_slots", row_slots, &[I32])?;
    let [_, width] = stream.shape("x", x, &[Bf16, F16, E4m3])?;
    stream.expect("x", x, x.dtype, [tokens, width])?;
    stream.expect("out", out, x.dtype, [rows, width])?;
    if out.elements() == 0 {
        return Ok(());
    }
    let lane = lane_width(width, &[x, out]);
    let kernel = kernel!("permute", T = x.dtype, PER_LANE = lane, TOP_K = top_k);
    let grid = Grid::of_warps("x", padding_warps(rows, width) + segments(tokens, width, lane));
    // SAFETY: the shapes are checked above.
    unsafe { stream.launch(kernel, grid, arguments![x, index_map, row_slots, out, tokens, rows, width]) }
}

/// `out[b, i] = scales[b, index[i] / divisor]` in f32, or zero where the index is -1.
///
/// With `row_slots` for `index` and `top_k` for `divisor`, this takes tokens' scales to the sorted buffer.
pub fn gather_scales(stream: &Stream, scales: &Tensor, index: &Tensor, divisor: usize, out: &Tensor) -> Result<()> {
    let [blocks, sources] = stream.shape("scales", scales, &[F32])?;
    let [targets] = stream.shape("index", index, &[I32])?;
    stream.expect("out", out, F32, [blocks, targets])?;
    require!(
        (1..=super::MAX_TOP_K).contains(&divisor),
        "divisor",
        "is {divisor}, and must be 1 to {}",
        super::MAX_TOP_K
    );
    let grid = Grid::of_warps("index", targets.div_ceil(32));
    // SAFETY: the shapes are checked above.
    unsafe {
        stream.launch(kernel!("gather_scales"), grid, arguments![scales, index, out, blocks, sources, targets, divisor])
    }
}

/// Sums each token's rows of `x` `[rows, width]` into `out` `[tokens, width]`, in f32 and in slot order, times
/// `weights`, f32 `[tokens, top_k]`, if given.
pub fn finalize(stream: &Stream, x: &Tensor, index_map: &Tensor, weights: Option<&Tensor>, out: &Tensor) -> Result<()> {
    let [tokens, top_k] = slot_shape(stream, "index_map", index_map)?;
    let [rows, width] = stream.shape("x", x, DType::HALVES)?;
    stream.expect("weights", weights, F32, [tokens, top_k])?;
    stream.expect("out", out, x.dtype, [tokens, width])?;
    let lane = lane_width(width, &[x, out]);
    let kernel = kernel!("finalize", T = x.dtype, PER_LANE = lane, TOP_K = top_k);
    let grid = Grid::of_warps("out", segments(tokens, width, lane));
    // SAFETY: the shapes are checked above.
    unsafe { stream.launch(kernel, grid, arguments![x, index_map, weights, out, tokens, rows, width]) }
}

/// The gradients of a weighted [`finalize`], with zeros in the padding rows. Without weights, use [`permute`].
#[expect(clippy::too_many_arguments)]
pub fn finalize_backward(
    stream: &Stream,
    grad: &Tensor,
    x: &Tensor,
    index_map: &Tensor,
    row_slots: &Tensor,
    weights: &Tensor,
    grad_x: &Tensor,
    grad_weights: &Tensor,
) -> Result<()> {
    const WARPS: usize = 4;
    let [tokens, top_k] = slot_shape(stream, "index_map", index_map)?;
    let [rows, width] = stream.shape("x", x, DType::HALVES)?;
    stream.expect("grad", grad, x.dtype, [tokens, width])?;
    stream.expect("row_slots", row_slots, I32, [rows])?;
    stream.expect("weights", weights, F32, [tokens, top_k])?;
    stream.expect("grad_x", grad_x, x.dtype, [rows, width])?;
    stream.expect("grad_weights", grad_weights, F32, [tokens, top_k])?;
    let kernel =
        kernel!("finalize_backward", T = x.dtype, PER_LANE = lane_width(width, &[grad, x, grad_x]), TOP_K = top_k);
    let grid = Grid {
        blocks: padding_warps(rows, width).div_ceil(WARPS) + tokens * top_k,
        threads: 32 * WARPS as u32,
        argument: "index_map",
    };
    // SAFETY: the shapes are checked above.
    unsafe {
        stream.launch(
            kernel,
            grid,
            arguments![grad, x, index_map, row_slots, weights, grad_x, grad_weights, rows, width],
        )
    }
}

/// The warps that clear the padding rows, as in `rows.cuh`.
fn padding_warps(rows: usize, width: usize) -> usize {
    const ROWS_PER_WARP: usize = 8;
    const COLUMNS_PER_WARP: usize = 2048;
    rows.div_ceil(ROWS_PER_WARP) * width.div_ceil(COLUMNS_PER_WARP).max(1)
}
