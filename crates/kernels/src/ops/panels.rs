//! Quantising the operands of Hopper's FP8 GEMMs.
//!
//! An operand is a stack of *panels*: E4M3 data `[panels, lines, FP8_BLOCK]`, and an f32 scale for each line,
//! `[panels, lines]`. The last dimension is the one that is summed over, padded with zeros. A matrix `[height, width]`
//! is stored *by rows*, as `ceil(width / FP8_BLOCK)` panels of `height` lines, or *by columns*, which is the same of its
//! transpose. By columns, each expert's rows of a sorted buffer start a panel: see [`sorted_panel_count`].
//!
//! `offsets` is that of [`grouped_gemm`](super::grouped_gemm). What belongs to no expert is not written.

use super::activation::halved;
use super::gemm::expert_count;
use super::{ExpertForm, FP8_BLOCK, GEMM_ALIGN, MAX_TOP_K, require_vector_rows};
use crate::DType::{Bf16, E4m3, F32, I32};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Argument, Grid, MAX_SIZE, arguments, pass_by_value};
use crate::{DType, Result, Stream, Tensor};

/// An operand of the FP8 GEMMs.
#[derive(Clone, Copy, Debug)]
pub struct Panels<'a> {
    /// E4M3 `[panels, lines, FP8_BLOCK]`.
    pub data: Tensor<'a>,
    /// f32 `[panels, lines]`.
    pub scales: Tensor<'a>,
}

/// The panels of a sorted buffer by columns. Expert `e` starts at `sorted_panel_count(offsets[e], e)`.
pub fn sorted_panel_count(rows: usize, experts: usize) -> usize {
    (rows / GEMM_ALIGN + experts) / 2
}

/// Quantises each matrix of `stack` `[experts, height, width]`, which may be f32, with one scale for 128 x 128
/// elements. Each matrix's panels follow those of the one before. Both sizes are multiples of 8.
pub fn weight_panels(
    stream: &Stream,
    stack: &Tensor,
    by_rows: Option<&Panels>,
    by_columns: Option<&Panels>,
) -> Result<()> {
    stream.require_hopper()?;
    let [experts, height, width] = stream.shape("stack", stack, DType::FLOATS)?;
    let panels = WeightPanels::new(stream, stack, ("by_rows", by_rows), ("by_columns", by_columns))?;
    let wide = stack.dtype == F32;
    let kernel = kernel!("weight_panels", T = if wide { Bf16 } else { stack.dtype }, WIDE = wide);
    let grid = tiles("stack", experts * height.div_ceil(FP8_BLOCK), width);
    // SAFETY: the shapes and alignments are checked above.
    unsafe { stream.launch(kernel, grid, arguments![stack, panels]) }
}

/// Quantises a sorted buffer. That is `x` `[rows, width]` or, with `row_slots`, the permutation of the tokens in `x`.
///
/// With `in_blocks`, each 128 lines of `by_columns` share a scale.
#[expect(clippy::too_many_arguments)]
pub fn sorted_panels(
    stream: &Stream,
    x: &Tensor,
    row_slots: Option<&Tensor>,
    offsets: &Tensor,
    top_k: usize,
    in_blocks: bool,
    by_rows: Option<&Panels>,
    by_columns: Option<&Panels>,
) -> Result<()> {
    const TILES_PER_BLOCK: usize = 4; // which share the search for their rows
    let [tokens, width] = stream.shape("x", x, DType::HALVES)?;
    require_vector_rows("x", x)?;
    require!((1..=MAX_TOP_K).contains(&top_k), "top_k", "is {top_k}, and must be 1 to {MAX_TOP_K}");
    let ([rows], top_k) = match row_slots {
        Some(row_slots) => (stream.shape("row_slots", row_slots, &[I32])?, top_k),
        None => ([tokens], 1),
    };
    require!(tokens * top_k <= MAX_SIZE, "x", "has over 2^30 slots: split the batch");
    let experts = expert_count(stream, offsets, rows)?;
    let panels = sorted_panel_count(rows, experts);
    let by_rows = expect_panels(stream, "by_rows", by_rows, width.div_ceil(FP8_BLOCK), rows)?;
    let by_columns = expect_panels(stream, "by_columns", by_columns, panels, width)?;
    // SAFETY: the shapes and alignments are checked above.
    unsafe {
        stream.launch(
            kernel!(
                "sorted_panels",
                T = x.dtype,
                TOP_K = top_k,
                IN_BLOCKS = in_blocks,
                TILES_PER_BLOCK = TILES_PER_BLOCK
            ),
            tiles("x", panels, width.div_ceil(TILES_PER_BLOCK)),
            arguments![x, row_slots, offsets, by_rows, by_columns, experts, tokens, rows, width],
        )
    }
}

/// [`weighted_swiglu`](super::weighted_swiglu), and [`sorted_panels`] of its result by rows.
pub fn swiglu_panels(
    stream: &Stream,
    x: &Tensor,
    row_weights: &Tensor,
    offsets: &Tensor,
    form: ExpertForm,
    by_rows: &Panels,
) -> Result<()> {
    let [rows, width] = preactivation_shape(stream, x, row_weights, 8)?;
    let experts = expert_count(stream, offsets, rows)?;
    let by_rows = expect_panels(stream, "by_rows", Some(by_rows), width.div_ceil(FP8_BLOCK), rows)?;
    let kernel = form.apply(kernel!("swiglu_panels", T = x.dtype))?;
    let grid = tiles("x", sorted_panel_count(rows, experts), width);
    // SAFETY: the shapes and alignments are checked above.
    unsafe { stream.launch(kernel, grid, arguments![x, row_weights, offsets, by_rows, experts, rows, width]) }
}

/// [`weighted_swiglu_backward`](super::weighted_swiglu_backward), and [`sorted_panels`] of its results: of `x`'s gradient
/// both ways, and of the activation by columns, in blocks.
///
/// `width` must be a multiple of [`FP8_BLOCK`], and the form not interleaved. `shares` is f32 `[rows, width / FP8_BLOCK]`.
#[expect(clippy::too_many_arguments)]
pub fn swiglu_backward_panels(
    stream: &Stream,
    grad: &Tensor,
    x: &Tensor,
    row_weights: &Tensor,
    offsets: &Tensor,
    form: ExpertForm,
    by_rows: &Panels,
    by_columns: &Panels,
    activation: &Panels,
    shares: &Tensor,
) -> Result<()> {
    let [rows, width] = preactivation_shape(stream, x, row_weights, FP8_BLOCK)?;
    require!(!form.interleaved, "form", "is interleaved: use weighted_swiglu_backward and sorted_panels");
    stream.expect("grad", grad, x.dtype, [rows, width])?;
    grad.require_aligned("grad")?;
    stream.expect("shares", shares, F32, [rows, width / FP8_BLOCK])?;
    let experts = expert_count(stream, offsets, rows)?;
    let panels = sorted_panel_count(rows, experts);
    let by_rows = expect_panels(stream, "by_rows", Some(by_rows), 2 * width / FP8_BLOCK, rows)?;
    let by_columns = expect_panels(stream, "by_columns", Some(by_columns), panels, 2 * width)?;
    let activation = expect_panels(stream, "activation", Some(activation), panels, width)?;
    // SAFETY: the shapes and alignments are checked above.
    unsafe {
        stream.launch(
            form.apply(kernel!("swiglu_backward_panels", T = x.dtype))?.shared_bytes(83 * 1024),
            tiles("x", panels, width),
            arguments![grad, x, row_weights, offsets, by_rows, by_columns, activation, shares, experts, rows, width],
        )
    }
}

/// Mirrors `Panels` in `panel_tiles.cuh`.
#[derive(Default)]
#[repr(C)]
pub(super) struct RawPanels {
    data: u64,
    scales: u64,
    lines: i32,
}

/// Mirrors `WeightPanels` in `panel_tiles.cuh`.
#[derive(Default)]
#[repr(C)]
pub(super) struct WeightPanels {
    by_rows: RawPanels,
    by_columns: RawPanels,
}

pass_by_value!(RawPanels, WeightPanels);

type NamedPanels<'a> = (&'static str, Option<&'a Panels<'a>>);

impl WeightPanels {
    /// Checks that `stack` can be quantised into these.
    pub fn new(stream: &Stream, stack: &Tensor, by_rows: NamedPanels, by_columns: NamedPanels) -> Result<Self> {
        let [experts, height, width] = stream.shape("stack", stack, DType::FLOATS)?;
        require_vector_rows("stack", stack)?;
        require!(height.is_multiple_of(8), "stack", "has {height} rows: pad them to a multiple of 8");
        Ok(Self {
            by_rows: expect_panels(stream, by_rows.0, by_rows.1, experts * width.div_ceil(FP8_BLOCK), height)?,
            by_columns: expect_panels(stream, by_columns.0, by_columns.1, experts * height.div_ceil(FP8_BLOCK), width)?,
        })
    }
}

pub(super) fn expect_panels(
    stream: &Stream,
    name: &'static str,
    panels: Option<&Panels>,
    count: usize,
    lines: usize,
) -> Result<RawPanels> {
    let Some(Panels { data, scales }) = panels else {
        return Ok(RawPanels { lines: lines.raw(), ..RawPanels::default() });
    };
    stream.expect(name, data, E4m3, [count, lines, FP8_BLOCK])?;
    stream.expect(name, scales, F32, [count, lines])?;
    data.require_aligned(name)?;
    scales.require_aligned(name)?;
    Ok(RawPanels { data: data.address, scales: scales.address, lines: lines.raw() })
}

fn preactivation_shape(stream: &Stream, x: &Tensor, row_weights: &Tensor, multiple: usize) -> Result<[usize; 2]> {
    let [rows, width] = halved(stream, "x", x, DType::HALVES)?;
    require!(width.is_multiple_of(multiple), "x", "has {width} gates: pad them to a multiple of {multiple}");
    x.require_aligned("x")?;
    stream.expect("row_weights", row_weights, F32, [rows])?;
    Ok([rows, width])
}

/// A block for each tile of 128 x 128.
fn tiles(argument: &'static str, down: usize, width: usize) -> Grid {
    Grid { blocks: down * width.div_ceil(FP8_BLOCK), threads: 256, argument }
}
