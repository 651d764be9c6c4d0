//! Hopper's grouped GEMMs on block-scaled FP8. `offsets` and `scratch` are those of the 16-bit ones.

use super::gemm::{Form, Problem};
use super::panels::expect_panels;
use super::{FP8_BLOCK, Panels, require_vector_rows, sorted_panel_count};
use crate::DType::{Bf16, E4m3, F32};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Grid, MAX_SIZE, TensorMap, arguments, pass_by_value};
use crate::{DType, Result, Stream, Tensor};

/// `out[rows] = x[rows] @ weights[expert].T + bias[expert]`, with `out` `[rows, n]` and `bias` `[experts, n]`.
///
/// `x` is a sorted buffer by rows, and `weights` comes from [`weight_panels`](super::weight_panels), with `n` lines.
pub fn grouped_gemm_fp8(
    stream: &Stream,
    x: &Panels,
    weights: &Panels,
    bias: Option<&Tensor>,
    offsets: &Tensor,
    scratch: &Tensor,
    out: &Tensor,
) -> Result<()> {
    let [rows, n] = stream.shape("out", out, DType::HALVES)?;
    let [panels, _, _] = stream.shape("x", &x.data, &[E4m3])?;
    require!((1..=1 << 23).contains(&panels), "x", "has {panels} panels, and must have 1 to 2^23");
    let mut problem = Problem::new(stream, offsets, scratch, rows, [0, n, panels * FP8_BLOCK])?;
    let experts = problem.experts as usize;
    expect_panels(stream, "x", Some(x), panels, rows)?;
    expect_panels(stream, "weights", Some(weights), experts * panels, n)?;
    problem.add_bias(stream, bias, out.dtype, n)?;
    run(stream, Form::Rows, problem, [x, weights], false, scratch, out)
}

/// `out[expert] = left[rows].T @ right[rows]`, of two sorted buffers by columns. `out` `[experts, m, n]` may be f32.
/// An expert without rows gets zeros. `right_in_blocks` says that `right` was quantised so, and is faster.
#[expect(clippy::too_many_arguments)]
pub fn grouped_weight_gradient_fp8(
    stream: &Stream,
    left: &Panels,
    right: &Panels,
    offsets: &Tensor,
    scratch: &Tensor,
    rows: usize,
    right_in_blocks: bool,
    out: &Tensor,
) -> Result<()> {
    let [_, m, n] = stream.shape("out", out, DType::FLOATS)?;
    require!(m > 0 && m.is_multiple_of(8), "out", "has {m} rows: pad them to a multiple of 8");
    require!(rows <= MAX_SIZE, "rows", "is {rows}: keep it within 2^30");
    let problem = Problem::new(stream, offsets, scratch, rows, [m, n, 0])?;
    let experts = problem.experts as usize;
    stream.expect("out", out, out.dtype, [experts, m, n])?;
    expect_panels(stream, "left", Some(left), sorted_panel_count(rows, experts), m)?;
    expect_panels(stream, "right", Some(right), sorted_panel_count(rows, experts), n)?;
    if rows == 0 {
        stream.clear(out)
    } else {
        run(stream, Form::Weights, problem, [left, right], !right_in_blocks, scratch, out)
    }
}

/// Mirrors `grouped_gemm_fp8.cu`.
#[repr(C)]
struct Operands {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
    a_scales: u64,
    b_scales: u64,
}

pass_by_value!(Operands);

fn run(
    stream: &Stream,
    form: Form,
    mut problem: Problem,
    [a, b]: [&Panels; 2],
    column_scales: bool,
    scratch: &Tensor,
    out: &Tensor,
) -> Result<()> {
    require_vector_rows("out", out)?;
    if problem.rows == 0 {
        return Ok(());
    }
    problem.out = out.address;
    let wide = out.dtype == F32;
    let operands = Operands {
        a: boxes(stream, &a.data, 128)?,
        b: boxes(stream, &b.data, 256)?,
        out: if wide { TensorMap::default() } else { boxes(stream, out, 16)? },
        a_scales: a.scales.address,
        b_scales: b.scales.address,
    };
    let kernel = kernel!(
        "grouped_gemm_fp8",
        T = if wide { Bf16 } else { out.dtype },
        FORM = form.name(),
        WIDE = wide,
        BIAS = problem.bias != 0,
        COLUMN_SCALES = column_scales,
    );
    let grid = Grid { blocks: stream.multiprocessors(), threads: 384, argument: "stream" };
    stream.clear(scratch)?;
    // SAFETY: each public op checks its shapes against the sizes in `problem`.
    unsafe { stream.launch(kernel.shared_bytes(227 * 1024), grid, arguments![operands, problem]) }
}

/// A stack of matrices, to be moved in boxes of `lines` x 128 bytes.
fn boxes(stream: &Stream, tensor: &Tensor, lines: u32) -> Result<TensorMap> {
    let mut sizes = [0, 1, 2].map(|i| tensor.shape().iter().rev().nth(i).copied().unwrap_or(1));
    sizes[0] = sizes[0] * tensor.dtype.size() / 2; // the map counts 16-bit elements
    stream.tensor_map(tensor.address, &sizes, &[sizes[0], sizes[0] * sizes[1]], &[64, lines, 1])
}
