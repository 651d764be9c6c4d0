//! Choosing experts, and sorting slots by expert.

use super::slot_shape;
use crate::DType::{F32, I32};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Grid, arguments};
use crate::{DType, Result, Stream, Tensor};

/// The most experts that a router can have.
pub const MAX_EXPERTS: usize = 1024;

/// The rows of the scratch space that [`sort_slots`] needs.
pub const SORT_CHUNKS: usize = 128;

/// Picks each token's experts from `logits` `[tokens, experts]`, which may also be f32.
///
/// Scores are the logits' softmax, or their sigmoid. `bias`, f32 `[experts]`, is added for the choice only. With
/// more than one of `groups`, only the `top_groups` whose two best experts sum highest are eligible. `chosen`, i32
/// `[tokens, top_k]`, lists the best first, and the lower expert on a tie. `weights`, f32 of the same shape, are their
/// scores, over their sum if `renormalize`, times `scale`.
#[expect(clippy::too_many_arguments)]
pub fn select_experts(
    stream: &Stream,
    logits: &Tensor,
    bias: Option<&Tensor>,
    sigmoid: bool,
    renormalize: bool,
    scale: f32,
    groups: usize,
    top_groups: usize,
    weights: &Tensor,
    chosen: &Tensor,
) -> Result<()> {
    let [tokens, experts, top_k] = router_shape(stream, logits, chosen)?;
    stream.expect("bias", bias, F32, [experts])?;
    stream.expect("weights", weights, F32, [tokens, top_k])?;
    let divides = (1..=32).contains(&groups) && experts.is_multiple_of(groups);
    require!(divides, "groups", "is {groups}, and must be at most 32 and divide the {experts} experts");
    require!((1..=groups).contains(&top_groups), "top_groups", "is {top_groups}, and must be 1 to {groups}");
    let eligible = experts / groups * top_groups;
    require!(top_k <= eligible, "chosen", "has {top_k} slots a token, and only {eligible} experts are eligible");
    let kernel = kernel!("select_experts", T = logits.dtype, EXPERTS = experts, SIGMOID = sigmoid, GROUPS = groups);
    let grid = Grid::of_warps("logits", tokens);
    // SAFETY: the shapes are checked above.
    unsafe {
        stream.launch(
            kernel,
            grid,
            arguments![logits, bias, weights, chosen, tokens, top_k, top_groups, renormalize, scale],
        )
    }
}

/// The gradient of [`select_experts`]' weights with respect to the logits.
#[expect(clippy::too_many_arguments)]
pub fn select_experts_backward(
    stream: &Stream,
    grad_weights: &Tensor,
    logits: &Tensor,
    chosen: &Tensor,
    sigmoid: bool,
    renormalize: bool,
    scale: f32,
    grad_logits: &Tensor,
) -> Result<()> {
    let [tokens, experts, top_k] = router_shape(stream, logits, chosen)?;
    stream.expect("grad_weights", grad_weights, F32, [tokens, top_k])?;
    stream.expect("grad_logits", grad_logits, logits.dtype, [tokens, experts])?;
    let kernel = kernel!("select_experts_backward", T = logits.dtype, EXPERTS = experts, SIGMOID = sigmoid);
    let grid = Grid::of_warps("logits", tokens);
    // SAFETY: the shapes are checked above.
    unsafe {
        stream.launch(
            kernel,
            grid,
            arguments![grad_weights, logits, chosen, grad_logits, tokens, top_k, renormalize, scale],
        )
    }
}

/// The rows that a sorted buffer needs, whatever is chosen, when each expert's are padded to a multiple of `align`.
pub fn sorted_rows(slots: usize, local_experts: usize, align: usize) -> usize {
    (slots + local_experts.min(slots) * (align - 1)) / align * align
}

/// Sorts the slots of the local experts, stably, and pads each expert's rows to a multiple of `align`.
///
/// All tensors are i32. `counts` `[experts]` gets every expert's slots. `offsets` `[local experts + 1]` gets the
/// bounds of the rows of the experts from `first_local` on. `row_slots` has [`sorted_rows`] entries or more. If it
/// has fewer, slots that do not fit are dropped. `scratch` is `[SORT_CHUNKS, experts]`.
#[expect(clippy::too_many_arguments)]
pub fn sort_slots(
    stream: &Stream,
    chosen: &Tensor,
    first_local: usize,
    align: usize,
    scratch: &Tensor,
    index_map: &Tensor,
    row_slots: &Tensor,
    offsets: &Tensor,
    counts: &Tensor,
) -> Result<()> {
    const THREADS: usize = 1024;
    let [tokens, top_k] = slot_shape(stream, "chosen", chosen)?;
    let [experts] = stream.shape("counts", counts, &[I32])?;
    require_experts("counts", experts)?;
    let [bounds] = stream.shape("offsets", offsets, &[I32])?;
    let locals = bounds.saturating_sub(1);
    let inside = locals > 0 && first_local.saturating_add(locals) <= experts;
    require!(inside, "offsets", "is for {locals} experts from {first_local} on, and must be for some of the {experts}");
    require!((1..=1024).contains(&align), "align", "is {align}, and must be 1 to 1024");
    let [rows] = stream.shape("row_slots", row_slots, &[I32])?;
    stream.expect("scratch", scratch, I32, [SORT_CHUNKS, experts])?;
    stream.expect("index_map", index_map, I32, [tokens, top_k])?;

    let slots = tokens * top_k;
    let chunk = slots.div_ceil(SORT_CHUNKS).max(1).next_multiple_of(THREADS);
    let grid = || Grid { blocks: slots.div_ceil(chunk).max(1), threads: THREADS as u32, argument: "chosen" };
    // SAFETY: the shapes are checked above, and there are at most `SORT_CHUNKS` blocks.
    unsafe {
        stream.launch(kernel!("count_slots"), grid(), arguments![chosen, scratch, slots, chunk, experts])?;
        stream.launch(
            kernel!("place_slots"),
            grid(),
            arguments![
                chosen,
                scratch,
                index_map,
                row_slots,
                offsets,
                counts,
                slots,
                chunk,
                experts,
                first_local,
                locals,
                align,
                rows
            ],
        )
    }
}

fn router_shape(stream: &Stream, logits: &Tensor, chosen: &Tensor) -> Result<[usize; 3]> {
    let [tokens, experts] = stream.shape("logits", logits, DType::FLOATS)?;
    require_experts("logits", experts)?;
    let [_, top_k] = slot_shape(stream, "chosen", chosen)?;
    stream.expect("chosen", chosen, I32, [tokens, top_k])?;
    Ok([tokens, experts, top_k])
}

fn require_experts(name: &'static str, experts: usize) -> Result<()> {
    require!(
        (1..=MAX_EXPERTS).contains(&experts),
        name,
        "is for {experts} experts, and must be for 1 to {MAX_EXPERTS}"
    );
    Ok(())
}
