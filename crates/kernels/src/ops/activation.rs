//! The experts' activation on its own.

use super::{ExpertForm, lane_width, segments};
use crate::DType::F32;
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Grid, arguments};
use crate::{DType, Result, Stream, Tensor};

/// A row weight's gradient comes in shares, one for this many columns of the activation, for the caller to sum.
pub const COLUMNS_PER_SHARE: usize = 256;

/// `up * silu(gate)` from `x` `[rows, 2 * width]` into `out` `[rows, width]`, times `row_weights`, f32 `[rows]`, if
/// given. The gate is the first half of each row, or else the second.
pub fn swiglu(stream: &Stream, x: &Tensor, row_weights: Option<&Tensor>, gate_first: bool, out: &Tensor) -> Result<()> {
    activate(stream, x, row_weights, ExpertForm::SWIGLU, gate_first, out)
}

/// [`swiglu`] with weights, in any form.
pub fn weighted_swiglu(
    stream: &Stream,
    x: &Tensor,
    row_weights: &Tensor,
    form: ExpertForm,
    out: &Tensor,
) -> Result<()> {
    activate(stream, x, Some(row_weights), form, true, out)
}

/// The gradient of [`swiglu`] without weights.
pub fn swiglu_backward(stream: &Stream, grad: &Tensor, x: &Tensor, gate_first: bool, grad_x: &Tensor) -> Result<()> {
    let [rows, width] = backward_shape(stream, grad, x, grad_x)?;
    let lane = lane_width(width, &[grad, x, grad_x]);
    let gate = gate_column(gate_first, width);
    let kernel = kernel!("swiglu_backward", T = x.dtype, PER_LANE = lane, WEIGHTED = false);
    let grid = Grid::of_warps("x", segments(rows, width, lane));
    // SAFETY: the shapes are checked above, and this variant leaves the null tensors alone.
    unsafe { stream.launch(kernel, grid, arguments![grad, x, None, grad_x, None, None, rows, width, gate]) }
}

/// The gradients of [`weighted_swiglu`], and its result again in `activation`.
///
/// `width` must be a multiple of 8. `shares` is f32 `[rows, ceil(width / COLUMNS_PER_SHARE)]`.
#[expect(clippy::too_many_arguments)]
pub fn weighted_swiglu_backward(
    stream: &Stream,
    grad: &Tensor,
    x: &Tensor,
    row_weights: &Tensor,
    form: ExpertForm,
    grad_x: &Tensor,
    activation: &Tensor,
    shares: &Tensor,
) -> Result<()> {
    let [rows, width] = backward_shape(stream, grad, x, grad_x)?;
    stream.expect("row_weights", row_weights, F32, [rows])?;
    stream.expect("activation", activation, x.dtype, [rows, width])?;
    stream.expect("shares", shares, F32, [rows, width.div_ceil(COLUMNS_PER_SHARE)])?;
    for (name, tensor) in [("grad", grad), ("x", x), ("grad_x", grad_x), ("activation", activation)] {
        super::require_vector_rows(name, tensor)?;
    }
    let kernel = form.apply(kernel!("swiglu_backward", T = x.dtype, PER_LANE = 8, WEIGHTED = true))?;
    let grid = Grid::of_warps("x", shares.elements());
    // SAFETY: the shapes and alignments are checked above.
    unsafe {
        stream.launch(kernel, grid, arguments![grad, x, row_weights, grad_x, activation, shares, rows, width, 0usize])
    }
}

/// `[rows, width]` of a matrix whose rows are a gate and an up of that width.
pub(super) fn halved(stream: &Stream, name: &'static str, x: &Tensor, dtypes: &[DType]) -> Result<[usize; 2]> {
    let [rows, both] = stream.shape(name, x, dtypes)?;
    require!(both.is_multiple_of(2), name, "has {both} columns, which do not split into gate and up halves");
    Ok([rows, both / 2])
}

pub(super) fn gate_column(gate_first: bool, width: usize) -> usize {
    if gate_first { 0 } else { width }
}

fn activate(
    stream: &Stream,
    x: &Tensor,
    row_weights: Option<&Tensor>,
    form: ExpertForm,
    gate_first: bool,
    out: &Tensor,
) -> Result<()> {
    let [rows, width] = halved(stream, "x", x, DType::HALVES)?;
    stream.expect("row_weights", row_weights, F32, [rows])?;
    stream.expect("out", out, x.dtype, [rows, width])?;
    let lane = lane_width(width, &[x, out]);
    let gate = gate_column(gate_first, width);
    let kernel = form.apply(kernel!("swiglu", T = x.dtype, PER_LANE = lane))?;
    let grid = Grid::of_warps("x", segments(rows, width, lane));
    // SAFETY: the shapes are checked above.
    unsafe { stream.launch(kernel, grid, arguments![x, row_weights, out, rows, width, gate]) }
}

fn backward_shape(stream: &Stream, grad: &Tensor, x: &Tensor, grad_x: &Tensor) -> Result<[usize; 2]> {
    let [rows, width] = halved(stream, "x", x, DType::HALVES)?;
    stream.expect("grad", grad, x.dtype, [rows, width])?;
    stream.expect("grad_x", grad_x, x.dtype, [rows, 2 * width])?;
    Ok([rows, width])
}
