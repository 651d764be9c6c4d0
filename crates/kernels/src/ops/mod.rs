//! The ops. Each takes its inputs, then its settings, then the outputs that it fills.
//!
//! A *slot* is one of a token's choices of expert, numbered `token * top_k + k`. A *sorted buffer* has a row for each
//! slot of a local expert, ordered by expert and then by slot, and padding rows. `index_map`, i32 `[tokens, top_k]`,
//! gives each slot's row, and `row_slots`, i32 `[rows]`, each row's slot. In both, -1 means none.
//!
//! Tensors are contiguous, and data is bf16 or f16, unless an op says otherwise.

mod activation;
mod attention;
mod form;
mod fp8;
mod fp8_gemm;
mod gemm;
mod movement;
mod panels;
mod routing;

pub use activation::*;
pub use attention::*;
pub use form::*;
pub use fp8::*;
pub use fp8_gemm::*;
pub use gemm::*;
pub use movement::*;
pub use panels::*;
pub use routing::*;

use crate::error::require;
use crate::stream::MAX_SIZE;
use crate::{DType, Result, Stream, Tensor};

/// The most experts that a token can choose.
pub const MAX_TOP_K: usize = 32;

/// A tensor and its argument name, for errors.
type Named<'a> = (&'static str, &'a Tensor<'a>);

/// `[tokens, top_k]` of a tensor with an index for each slot.
fn slot_shape(stream: &Stream, name: &'static str, tensor: &Tensor) -> Result<[usize; 2]> {
    let [tokens, top_k] = stream.shape(name, tensor, &[DType::I32])?;
    require!((1..=MAX_TOP_K).contains(&top_k), name, "has {top_k} slots a token, and must have 1 to {MAX_TOP_K}");
    require!(tokens * top_k <= MAX_SIZE, name, "has over 2^30 slots: split the batch");
    Ok([tokens, top_k])
}

/// The elements that a lane moves at once: 16 bytes' worth if every row allows it, else one.
fn lane_width(width: usize, tensors: &[&Tensor]) -> usize {
    let most = 16 / tensors[0].dtype.size();
    if width.is_multiple_of(most) && tensors.iter().all(|tensor| tensor.is_aligned()) { most } else { 1 }
}

/// The warps that cover a matrix, as `Segment` in `rows.cuh` assigns them.
fn segments(rows: usize, width: usize, lane_width: usize) -> usize {
    rows * width.div_ceil(32 * lane_width)
}

/// For ops that only move 16 bytes at a time: every row of a contiguous 16-bit tensor must start on such a boundary.
fn require_vector_rows(name: &'static str, tensor: &Tensor) -> Result<()> {
    let width = tensor.shape().last().copied().unwrap_or(0);
    require!(width > 0 && width.is_multiple_of(8), name, "has {width} columns: pad them to a multiple of 8");
    tensor.require_aligned(name)
}
