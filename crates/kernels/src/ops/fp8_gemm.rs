//! Hopper's grouped GEMMs on block-scaled FP8. `offsets` and `scratch` are those of the 16-bit ones.

use super::gemm::{Form, Problem};
use super::panels::{WeightPanels, expect_panels};
use super::{ExpertForm, FP8_BLOCK, Panels, require_vector_rows, sorted_panel_count};
use crate::DType::{Bf16, E4m3, F32};
use crate::error::require;
use crate::kernel::kernel;
use crate::stream::{Grid, MAX_SIZE, TensorMap, arguments, pass_by_value};
use crate::{DType, Result, Stream, Tensor};

/// `out[rows] = x[rows] @ weights[expert].T + bias[expert]`, with `out` `[rows, n]` and `bias` `[experts, n]`.
///
/// `x` is a sorted buffer by rows, and `weights` comes from [`weight_panels`](super::weight_panels), with `n` lines.
///
/// With `row_slots`, the kernel gathers the rows itself. `x.data` is then `[tokens, width]`, as
/// [`quantize`](super::quantize) gives it, and `x.scales` is `[width / FP8_BLOCK, rows]`, as
/// [`gather_scales`](super::gather_scales) makes it from the tokens' scales. Without `row_slots`, `top_k` is ignored.
#[expect(clippy::too_many_arguments)]
pub fn grouped_gemm_fp8(
    stream: &Stream,
    x: &Panels,
    row_slots: Option<&Tensor>,
    top_k: usize,
    weights: &Panels,
    bias: Option<&Tensor>,
    offsets: &Tensor,
    scratch: &Tensor,
    out: &Tensor,
) -> Result<()> {
    Gemm::projection(stream, x, row_slots.zip(Some(top_k)), weights, bias, offsets, scratch, 0, out)?.run()
}

/// [`grouped_gemm_fp8`] and what comes before and after it in a layer's forward pass, as one kernel with the same bits.
///
/// With `stack`, which has the type of `out` and the layout that `form` gives, it is first [`weight_panels`] into
/// `weights`, and the other way into `for_backward`. With `row_weights` and `activation`, it is then [`swiglu_panels`] of
/// `out`, whose gates must be a multiple of [`FP8_BLOCK`] and not interleaved. `scratch` is i32 `[experts + 1]`.
///
/// [`weight_panels`]: super::weight_panels
/// [`swiglu_panels`]: super::swiglu_panels
#[expect(clippy::too_many_arguments)]
pub fn grouped_forward_fp8(
    stream: &Stream,
    x: &Panels,
    row_slots: Option<&Tensor>,
    top_k: usize,
    stack: Option<&Tensor>,
    bias: Option<&Tensor>,
    row_weights: Option<&Tensor>,
    offsets: &Tensor,
    scratch: &Tensor,
    form: ExpertForm,
    weights: &Panels,
    for_backward: Option<&Panels>,
    out: &Tensor,
    activation: Option<&Panels>,
) -> Result<()> {
    let mut gemm = Gemm::projection(stream, x, row_slots.zip(Some(top_k)), weights, bias, offsets, scratch, 1, out)?;
    match stack {
        Some(stack) => gemm.quantize(stack, form.transposed, for_backward)?,
        None => require!(for_backward.is_none(), "for_backward", "is given without the `stack` to fill it from"),
    }
    match row_weights.zip(activation) {
        Some((row_weights, activation)) => gemm.activate(form, row_weights, activation)?,
        None => require!(row_weights.is_none() && activation.is_none(), "activation", "and `row_weights` go together"),
    }
    gemm.run()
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
        return stream.clear(out);
    }
    Gemm { column_scales: !right_in_blocks, ..Gemm::new(stream, Form::Weights, problem, [left, right], scratch, out) }
        .run()
}

/// Mirrors `grouped_gemm_fp8.cu`.
#[repr(C)]
struct Operands {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
    activation: TensorMap,
    stack: TensorMap,
    columns: TensorMap,
    a_scales: u64,
    b_scales: u64,
    activation_scales: u64,
    weights: WeightPanels,
    multiplies_columns: bool,
}

pass_by_value!(Operands);

struct Gemm<'a> {
    stream: &'a Stream,
    form: Form,
    problem: Problem,
    a: &'a Panels<'a>,
    b: &'a Panels<'a>,
    scratch: &'a Tensor<'a>,
    out: &'a Tensor<'a>,
    column_scales: bool,
    /// The slots of each token, if the kernel gathers `a`.
    top_k: Option<usize>,
    /// The weights that the kernel makes `b` from.
    stack: Option<&'a Tensor<'a>>,
    weights: WeightPanels,
    /// The data of `weights.by_columns`, if the kernel writes them.
    columns: Option<&'a Tensor<'a>>,
    multiplies_columns: bool,
    activation: Option<&'a Panels<'a>>,
    expert_form: ExpertForm,
}

impl<'a> Gemm<'a> {
    fn new(
        stream: &'a Stream,
        form: Form,
        problem: Problem,
        [a, b]: [&'a Panels; 2],
        scratch: &'a Tensor,
        out: &'a Tensor,
    ) -> Self {
        Self {
            stream,
            form,
            problem,
            a,
            b,
            scratch,
            out,
            column_scales: false,
            top_k: None,
            stack: None,
            weights: WeightPanels::default(),
            columns: None,
            multiplies_columns: false,
            activation: None,
            expert_form: ExpertForm::SWIGLU,
        }
    }

    #[expect(clippy::too_many_arguments)]
    fn projection(
        stream: &'a Stream,
        x: &'a Panels,
        slots: Option<(&Tensor, usize)>,
        weights: &'a Panels,
        bias: Option<&Tensor>,
        offsets: &Tensor,
        scratch: &'a Tensor,
        counters: usize,
        out: &'a Tensor,
    ) -> Result<Self> {
        let [rows, n] = stream.shape("out", out, DType::HALVES)?;
        let [panels, _] = stream.shape("x", &x.scales, &[F32])?;
        require!((1..=1 << 23).contains(&panels), "x", "has {panels} panels, and must have 1 to 2^23");
        let mut problem = Problem::with_counters(stream, offsets, scratch, counters, rows, [0, n, panels * FP8_BLOCK])?;
        let experts = problem.experts as usize;
        if let Some((row_slots, top_k)) = slots {
            expect_tokens(stream, x, panels, rows)?;
            problem.gather(stream, ("x", &x.data), row_slots, top_k)?;
        } else {
            expect_panels(stream, "x", Some(x), panels, rows)?;
        }
        expect_panels(stream, "weights", Some(weights), experts * panels, n)?;
        problem.add_bias(stream, bias, out.dtype, n)?;
        let top_k = slots.map(|(_, top_k)| top_k);
        Ok(Self { top_k, ..Self::new(stream, Form::Rows, problem, [x, weights], scratch, out) })
    }

    fn quantize(&mut self, stack: &'a Tensor, transposed: bool, for_backward: Option<&'a Panels>) -> Result<()> {
        let [experts, _, _] = self.stream.shape("stack", stack, &[self.out.dtype])?;
        let wanted = self.problem.experts as usize;
        require!(experts == wanted, "stack", "has {experts} matrices, and `offsets` is for {wanted}");
        let forward = ("weights", Some(self.b));
        let backward = ("for_backward", for_backward);
        let (by_rows, by_columns) = if transposed { (backward, forward) } else { (forward, backward) };
        self.weights = WeightPanels::new(self.stream, stack, by_rows, by_columns)?;
        self.columns = by_columns.1.map(|panels| &panels.data);
        self.multiplies_columns = transposed;
        self.stack = Some(stack);
        Ok(())
    }

    fn activate(&mut self, form: ExpertForm, row_weights: &Tensor, activation: &'a Panels) -> Result<()> {
        let rows = self.problem.rows as usize;
        let n = self.problem.n as usize;
        require!(n.is_multiple_of(2 * FP8_BLOCK), "out", "has {n} columns, not a multiple of 256: use swiglu_panels");
        require!(!form.interleaved, "form", "is interleaved: use swiglu_panels");
        self.stream.expect("row_weights", row_weights, F32, [rows])?;
        expect_panels(self.stream, "activation", Some(activation), n / 2 / FP8_BLOCK, rows)?;
        self.form = Form::Swiglu;
        self.expert_form = form;
        self.activation = Some(activation);
        self.problem.n /= 2;
        self.problem.row_weights = row_weights.address;
        Ok(())
    }

    fn run(mut self) -> Result<()> {
        let Self { stream, a, b, out, .. } = self;
        require_vector_rows("out", out)?;
        let has_rows = self.problem.rows > 0;
        if !has_rows && self.stack.is_none() {
            return Ok(());
        }
        self.problem.out = out.address;
        let wide = out.dtype == F32;
        let map =
            |tensor: Option<&Tensor>, lines| tensor.map_or(Ok(TensorMap::default()), |some| boxes(stream, some, lines));
        let operands = Operands {
            a: map((has_rows && self.top_k.is_none()).then_some(&a.data), 128)?,
            b: boxes(stream, &b.data, if self.form == Form::Swiglu { 128 } else { 256 })?,
            out: map((has_rows && !wide).then_some(out), 16)?,
            activation: map(self.activation.filter(|_| has_rows).map(|panels| &panels.data), 16)?,
            stack: map(self.stack, 128)?,
            columns: self.columns.map_or(Ok(TensorMap::default()), |data| column_boxes(stream, data))?,
            a_scales: a.scales.address,
            b_scales: b.scales.address,
            activation_scales: self.activation.map_or(0, |panels| panels.scales.address),
            weights: self.weights,
            multiplies_columns: self.multiplies_columns,
        };
        let kernel = kernel!(
            "grouped_gemm_fp8",
            T = if wide { Bf16 } else { out.dtype },
            FORM = self.form.name(),
            WIDE = wide,
            BIAS = self.problem.bias != 0,
            COLUMN_SCALES = self.column_scales,
            QUANTIZE = self.stack.is_some(),
            GATHER = self.top_k.is_some(),
            TOP_K = self.top_k.unwrap_or(1),
        );
        let kernel = self.expert_form.apply(kernel)?;
        let grid = Grid { blocks: stream.multiprocessors(), threads: 384, argument: "stream" };
        stream.clear(self.scratch)?;
        // SAFETY: each public op checks its shapes against the sizes in `problem`.
        unsafe { stream.launch(kernel.shared_bytes(227 * 1024), grid, arguments![operands, self.problem]) }
    }
}

/// Checks quantised tokens, whose scales are already in the order of the sorted buffer's `rows`.
fn expect_tokens(stream: &Stream, x: &Panels, panels: usize, rows: usize) -> Result<()> {
    let [tokens, _] = stream.shape("x", &x.data, &[E4m3])?;
    stream.expect("x", &x.data, E4m3, [tokens, panels * FP8_BLOCK])?;
    stream.expect("x", &x.scales, F32, [panels, rows])?;
    x.data.require_aligned("x")?;
    x.scales.require_aligned("x")
}

/// Panels whose line `8 * i + j` has the coordinates `(i, j)`. A box has 16 values of `i` and 2 of `j`.
fn column_boxes(stream: &Stream, data: &Tensor) -> Result<TensorMap> {
    const LINE: usize = FP8_BLOCK / 2; // the map counts 16-bit elements
    let panels = data.shape()[0];
    let lines = data.shape()[1];
    stream.tensor_map(data.address, &[LINE, lines / 8, 8, panels], &[8 * LINE, LINE, lines * LINE], &[64, 16, 2, 1])
}

/// A stack of matrices, to be moved in boxes of `lines` x 128 bytes.
fn boxes(stream: &Stream, tensor: &Tensor, lines: u32) -> Result<TensorMap> {
    let mut sizes = [0, 1, 2].map(|i| tensor.shape().iter().rev().nth(i).copied().unwrap_or(1));
    sizes[0] = sizes[0] * tensor.dtype.size() / 2; // the map counts 16-bit elements
    stream.tensor_map(tensor.address, &sizes, &[sizes[0], sizes[0] * sizes[1]], &[64, lines, 1])
}
