//! Hopper's grouped GEMMs, which make up the forward and backward pass of a layer of experts.
//!
//! `offsets`, i32 `[experts + 1]`, bounds each expert's rows of the sorted buffers, in multiples of [`GEMM_ALIGN`].
//! Rows past the last offset may hold anything, and are not written. Widths are multiples of 8. `tokens`
//! `[tokens, width]` stands for its permutation by `row_slots`, which is gathered on the fly and never stored.
//! `scratch`, i32 `[1]`, is overwritten, and must not be in use on another stream.

use super::activation::halved;
use super::{COLUMNS_PER_SHARE, ExpertForm, MAX_TOP_K, Named, require_vector_rows};
use crate::DType::{F32, I32};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Argument, Grid, MAX_SIZE, TensorMap, arguments, pass_by_value};
use crate::{DType, Result, Stream, Tensor};

/// The `align` that [`sort_slots`](super::sort_slots) must be given for these ops.
pub const GEMM_ALIGN: usize = 64;

/// `out[rows] = x[rows] @ weights[expert]`, with `weights` `[experts, k, n]`, or `[experts, n, k]` if `transposed`.
pub fn grouped_gemm(
    stream: &Stream,
    x: &Tensor,
    weights: &Tensor,
    offsets: &Tensor,
    scratch: &Tensor,
    transposed: bool,
    out: &Tensor,
) -> Result<()> {
    let [rows, k] = stream.shape("x", x, DType::HALVES)?;
    let [_, n] = stream.shape("out", out, &[x.dtype])?;
    let gemm = Gemm::new(stream, Form::Rows, offsets, scratch, rows, [0, n, k])?;
    let experts = gemm.problem.experts as usize;
    stream.expect("weights", weights, x.dtype, if transposed { [experts, n, k] } else { [experts, k, n] })?;
    stream.expect("out", out, x.dtype, [rows, n])?;
    gemm.run(("x", x), ("weights", weights), transposed, ("out", out))
}

/// `preactivation[rows] = tokens[rows] @ gate_up[expert].T + bias[expert]`, and `activation` `[rows, inner]` as
/// [`weighted_swiglu`](super::weighted_swiglu) would make of it. `gate_up` is `[experts, 2 * inner, width]` unless the
/// form is transposed, and `bias` `[experts, 2 * inner]`.
#[expect(clippy::too_many_arguments)]
pub fn grouped_swiglu(
    stream: &Stream,
    tokens: &Tensor,
    gate_up: &Tensor,
    bias: Option<&Tensor>,
    row_slots: &Tensor,
    offsets: &Tensor,
    scratch: &Tensor,
    row_weights: &Tensor,
    top_k: usize,
    form: ExpertForm,
    preactivation: &Tensor,
    activation: &Tensor,
) -> Result<()> {
    let [_, width] = stream.shape("tokens", tokens, DType::HALVES)?;
    let [rows, inner] = halved(stream, "preactivation", preactivation, &[tokens.dtype])?;
    let mut gemm = Gemm::new(stream, Form::Swiglu, offsets, scratch, rows, [0, inner, width])?;
    stream.expect("gate_up", gate_up, tokens.dtype, form.stack(gemm.problem.experts as usize, 2 * inner, width))?;
    gemm.problem.add_bias(stream, bias, tokens.dtype, 2 * inner)?;
    gemm.gather(Side::A, tokens, row_slots, top_k)?;
    gemm.activate(form, row_weights, activation, tokens.dtype)?;
    gemm.run(("tokens", tokens), ("gate_up", gate_up), !form.transposed, ("preactivation", preactivation))
}

/// [`weighted_swiglu_backward`](super::weighted_swiglu_backward) of the gradient `tokens[rows] @ down[expert]`, with
/// `down` `[experts, width, inner]` unless the form is transposed.
#[expect(clippy::too_many_arguments)]
pub fn grouped_swiglu_backward(
    stream: &Stream,
    tokens: &Tensor,
    down: &Tensor,
    preactivation: &Tensor,
    row_slots: &Tensor,
    offsets: &Tensor,
    scratch: &Tensor,
    row_weights: &Tensor,
    top_k: usize,
    form: ExpertForm,
    grad_preactivation: &Tensor,
    activation: &Tensor,
    shares: &Tensor,
) -> Result<()> {
    let [_, width] = stream.shape("tokens", tokens, DType::HALVES)?;
    let [rows, inner] = halved(stream, "preactivation", preactivation, &[tokens.dtype])?;
    preactivation.require_aligned("preactivation")?;
    let mut gemm = Gemm::new(stream, Form::SwigluBackward, offsets, scratch, rows, [0, inner, width])?;
    stream.expect("down", down, tokens.dtype, form.stack(gemm.problem.experts as usize, width, inner))?;
    stream.expect("grad_preactivation", grad_preactivation, tokens.dtype, [rows, 2 * inner])?;
    stream.expect("shares", shares, F32, [rows, inner.div_ceil(COLUMNS_PER_SHARE)])?;
    gemm.gather(Side::A, tokens, row_slots, top_k)?;
    gemm.activate(form, row_weights, activation, tokens.dtype)?;
    gemm.problem.preactivation = preactivation.address;
    gemm.problem.grad_weights = shares.address;
    gemm.run(("tokens", tokens), ("down", down), form.transposed, ("grad_preactivation", grad_preactivation))
}

/// `out[expert] = tokens[rows].T @ sorted[rows]` if `tokens_first`, else `sorted[rows].T @ tokens[rows]`.
/// An expert without rows gets zeros.
#[expect(clippy::too_many_arguments)]
pub fn grouped_weight_gradient(
    stream: &Stream,
    tokens: &Tensor,
    sorted: &Tensor,
    row_slots: &Tensor,
    offsets: &Tensor,
    scratch: &Tensor,
    top_k: usize,
    tokens_first: bool,
    out: &Tensor,
) -> Result<()> {
    let [_, token_width] = stream.shape("tokens", tokens, DType::HALVES)?;
    let [rows, sorted_width] = stream.shape("sorted", sorted, &[tokens.dtype])?;
    let gathered = ("tokens", tokens);
    let other = ("sorted", sorted);
    let (side, a, b, m, n) = match tokens_first {
        true => (Side::A, gathered, other, token_width, sorted_width),
        false => (Side::B, other, gathered, sorted_width, token_width),
    };
    let mut gemm = Gemm::new(stream, Form::Weights, offsets, scratch, rows, [m, n, 0])?;
    stream.expect("out", out, tokens.dtype, [gemm.problem.experts as usize, m, n])?;
    gemm.gather(side, tokens, row_slots, top_k)?;
    if rows == 0 { stream.clear(out) } else { gemm.run(a, b, false, ("out", out)) }
}

/// The experts that `offsets` bounds in a sorted buffer of that many rows, on a stream that can run these ops.
pub(super) fn expert_count(stream: &Stream, offsets: &Tensor, rows: usize) -> Result<usize> {
    stream.require_hopper()?;
    let [bounds] = stream.shape("offsets", offsets, &[I32])?;
    require!(bounds > 1, "offsets", "has {bounds} entries, and must have one more than there are experts");
    require!(rows.is_multiple_of(GEMM_ALIGN), "offsets", "is for {rows} rows: sort with an `align` of {GEMM_ALIGN}");
    Ok(bounds - 1)
}

// These three mirror `gemm_schedule.cuh`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Rows,
    Swiglu,
    SwigluBackward,
    Weights,
}

impl Form {
    pub fn name(self) -> &'static str {
        ["ROWS", "SWIGLU", "SWIGLU_BACKWARD", "WEIGHTS"][self as usize]
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Neither,
    A,
    B,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Problem {
    gathered: u64,
    row_slots: u64,
    offsets: u64,
    pub row_weights: u64,
    preactivation: u64,
    pub bias: u64,
    pub out: u64,
    activation: u64,
    grad_weights: u64,
    tickets: u64,
    pub experts: i32,
    pub rows: i32,
    tokens: i32,
    m: i32,
    pub n: i32,
    k: i32,
}

pass_by_value!(Problem);

impl Problem {
    pub fn new(stream: &Stream, offsets: &Tensor, scratch: &Tensor, rows: usize, sizes: [usize; 3]) -> Result<Self> {
        Self::with_counters(stream, offsets, scratch, 0, rows, sizes)
    }

    /// `scratch` holds the tickets, and `counters` more for each expert.
    pub fn with_counters(
        stream: &Stream,
        offsets: &Tensor,
        scratch: &Tensor,
        counters: usize,
        rows: usize,
        sizes: [usize; 3],
    ) -> Result<Self> {
        let experts = expert_count(stream, offsets, rows)?;
        stream.expect("scratch", scratch, I32, [1 + counters * experts])?;
        let experts = experts.raw();
        let [m, n, k] = sizes.map(Argument::raw);
        let rows = rows.raw();
        Ok(Self { offsets: offsets.address, tickets: scratch.address, experts, rows, m, n, k, ..Self::default() })
    }

    /// Makes the kernel read one operand's rows from `tokens`, a matrix whose shape the caller has checked.
    pub fn gather(&mut self, stream: &Stream, (name, tokens): Named, row_slots: &Tensor, top_k: usize) -> Result<()> {
        stream.expect("row_slots", row_slots, I32, [self.rows as usize])?;
        require!((1..=MAX_TOP_K).contains(&top_k), "top_k", "is {top_k}, and must be 1 to {MAX_TOP_K}");
        require!(tokens.shape()[0] * top_k <= MAX_SIZE, name, "has over 2^30 slots: split the batch");
        require!(tokens.elements() * tokens.dtype.size() < 1 << 35, name, "takes 32 GiB or more: split the batch");
        self.gathered = tokens.address;
        self.tokens = tokens.shape()[0].raw();
        self.row_slots = row_slots.address;
        Ok(())
    }

    pub fn add_bias(&mut self, stream: &Stream, bias: Option<&Tensor>, dtype: DType, width: usize) -> Result<()> {
        let Some(bias) = bias else { return Ok(()) };
        stream.expect("bias", bias, dtype, [self.experts as usize, width])?;
        bias.require_aligned("bias")?;
        self.bias = bias.address;
        Ok(())
    }
}

struct Gemm<'a> {
    stream: &'a Stream,
    scratch: &'a Tensor<'a>,
    form: Form,
    expert_form: ExpertForm,
    gather: Side,
    top_k: usize,
    problem: Problem,
}

impl<'a> Gemm<'a> {
    fn new(
        stream: &'a Stream,
        form: Form,
        offsets: &Tensor,
        scratch: &'a Tensor,
        rows: usize,
        sizes: [usize; 3],
    ) -> Result<Self> {
        let problem = Problem::new(stream, offsets, scratch, rows, sizes)?;
        Ok(Self { stream, scratch, form, expert_form: ExpertForm::SWIGLU, gather: Side::Neither, top_k: 1, problem })
    }

    fn gather(&mut self, side: Side, tokens: &Tensor, row_slots: &Tensor, top_k: usize) -> Result<()> {
        self.problem.gather(self.stream, ("tokens", tokens), row_slots, top_k)?;
        self.gather = side;
        self.top_k = top_k;
        Ok(())
    }

    fn activate(&mut self, form: ExpertForm, row_weights: &Tensor, activation: &Tensor, dtype: DType) -> Result<()> {
        let rows = self.problem.rows as usize;
        let inner = self.problem.n as usize;
        self.stream.expect("row_weights", row_weights, F32, [rows])?;
        self.stream.expect("activation", activation, dtype, [rows, inner])?;
        require_vector_rows("activation", activation)?;
        self.expert_form = form;
        self.problem.row_weights = row_weights.address;
        self.problem.activation = activation.address;
        Ok(())
    }

    fn run(mut self, a: Named, b: Named, b_is_k_major: bool, out: Named) -> Result<()> {
        for (name, tensor) in [a, b, out] {
            require_vector_rows(name, tensor)?;
        }
        if self.problem.rows == 0 {
            return Ok(());
        }
        self.problem.out = out.1.address;
        let a = self.boxes(Side::A, a.1)?;
        let b = self.boxes(Side::B, b.1)?;
        let kernel = kernel!(
            "grouped_gemm",
            T = out.1.dtype,
            FORM = self.form.name(),
            B_MAJOR = if b_is_k_major { "K_MAJOR" } else { "MN_MAJOR" },
            GATHER = ["NEITHER", "SIDE_A", "SIDE_B"][self.gather as usize],
            TOP_K = self.top_k,
            BIAS = self.problem.bias != 0,
        );
        let kernel = self.expert_form.apply(kernel)?;
        let grid = Grid { blocks: self.stream.multiprocessors(), threads: 384, argument: "stream" };
        self.stream.clear(self.scratch)?;
        // SAFETY: each public op checks its shapes against the sizes in `problem`.
        unsafe { self.stream.launch(kernel.shared_bytes(225 * 1024), grid, arguments![a, b, self.problem]) }
    }

    /// An operand as a stack of matrices, to be read in boxes of 64 x 64.
    fn boxes(&self, side: Side, tensor: &Tensor) -> Result<TensorMap> {
        if side == self.gather {
            return Ok(TensorMap::default());
        }
        let sizes = [0, 1, 2].map(|i| tensor.shape().iter().rev().nth(i).copied().unwrap_or(1));
        self.stream.tensor_map(tensor.address, &sizes, &[sizes[0], sizes[0] * sizes[1]], &[64, 64, 1])
    }
}
