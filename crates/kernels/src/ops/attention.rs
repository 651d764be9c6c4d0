//! Attention on Hopper.
//!
//! `q` is `[batch, query rows, heads, dim]`, `k` `[batch, key rows, key heads, dim]` and `v` the same with `value dim`,
//! where `heads` is a multiple of `key heads`. `dim` and `value dim` are both 64, 128 or 256, or 192 and 128. These
//! three and `grad` may be views whose strides are positive multiples of 8, with a last one of 1.
//!
//! `query_extent` and `key_extent` say which rows hold real tokens. Each is one of:
//!
//! - none: all rows;
//! - u8 `[batch, rows]`: the rows that are not zero there;
//! - i32 `[sequences + 1]`, for both or neither: the cumulative lengths of sequences packed into a batch of one.
//!
//! Other rows are never read, and their results are zeros, as are those of a query that sees no key. `causal` lets
//! each sequence's query i see its keys up to i. `plan`, i32 `[attention_plan_size]`, is overwritten, and the kernels
//! follow it unchecked. It must not overlap another argument, or be in use on another stream or thread.

use crate::DType::{F32, I32, U8};
use crate::error::require;
use crate::kernel::{Kernel, kernel};
use crate::stream::{Argument, Grid, MAX_SIZE, TensorMap, arguments, pass_by_value};
use crate::{DType, Result, Stream, Tensor};

/// The tiles that queries or keys are cut into. `packed` is the number of sequences, if they are packed.
pub fn attention_tiles(batch: usize, rows: usize, packed: Option<usize>) -> usize {
    pieces(TILE, batch, rows, packed)
}

/// The size of `plan`, for these numbers of [`attention_tiles`].
pub fn attention_plan_size(query_tiles: usize, key_tiles: usize) -> usize {
    (PLAN_HEADER_BYTES + ENTRY_BYTES * (query_tiles + key_tiles)) / 4
}

/// The shape of the backward pass's `scratch`, for queries of this shape. `packed` is as in [`attention_tiles`].
pub fn attention_scratch_shape([batch, rows, heads, dim]: [usize; 4], packed: Option<usize>) -> [usize; 2] {
    const WIDTH: usize = 2 * TILE; // a tile's statistics
    let sums = sums_size([batch, rows, heads, dim], packed) / WIDTH;
    [sums + heads * attention_tiles(batch, rows, packed), WIDTH]
}

/// The size of the backward pass's `turns`, for queries of this shape. `packed` is as in [`attention_tiles`].
pub fn attention_turns_size(queries @ [.., dim]: [usize; 4], packed: Option<usize>) -> usize {
    let part = if dim == 192 { 96 } else { 64 };
    sums_size(queries, packed) / (SLAB * part)
}

/// `softmax(scale * q k^T) v` into `out`, `[batch, query rows, heads, value dim]`. `scale` must be positive.
///
/// `log_sums`, f32 `[batch, heads, query rows]`, gets the logarithm to base 2 of each softmax's denominator, or plus
/// infinity where there is none.
#[expect(clippy::too_many_arguments)]
pub fn attention(
    stream: &Stream,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    query_extent: Option<&Tensor>,
    key_extent: Option<&Tensor>,
    causal: bool,
    scale: f32,
    plan: &Tensor,
    out: &Tensor,
    log_sums: &Tensor,
) -> Result<()> {
    general_attention(stream, q, k, v, query_extent, key_extent, None, causal, 0, scale, plan, out, log_sums)
}

/// [`attention`] with sinks and a sliding window.
///
/// `sinks`, f32 `[heads]`, adds one score to each real query's softmax, whose value is zero. A `window` other than 0
/// needs `causal`, and lets query i see only the keys after i - `window`.
#[expect(clippy::too_many_arguments)]
pub fn general_attention(
    stream: &Stream,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    query_extent: Option<&Tensor>,
    key_extent: Option<&Tensor>,
    sinks: Option<&Tensor>,
    causal: bool,
    window: usize,
    scale: f32,
    plan: &Tensor,
    out: &Tensor,
    log_sums: &Tensor,
) -> Result<()> {
    #[repr(C)]
    struct Problem {
        sources: [TiledInput; 3],
        plan: Plan,
        sinks: u64,
        outputs: [u64; 2],
        sizes: [i32; 4],
        scale: f32,
    }

    let batch = Batch::new(stream, [q, k, v], [query_extent, key_extent], scale, plan, out, log_sums)?;
    let [_, rows, heads, dim] = batch.queries;
    stream.expect("sinks", sinks, F32, [heads])?;
    let keys = if dim == 256 { 64 } else { TILE };
    let problem = Problem {
        sources: [batch.source("q", q, TILE)?, batch.source("k", k, keys)?, batch.source("v", v, keys)?],
        plan: batch.plan,
        sinks: sinks.raw(),
        outputs: [out.address, log_sums.address],
        sizes: [rows, heads, heads / batch.keys[2], reach(causal, window)?].map(Argument::raw),
        scale,
    };
    batch.write_plan()?;
    let shared_bytes = if dim == 192 { 209 * 1024 } else { 193 * 1024 };
    let kernel = batch.variant(kernel!("attention", CAUSAL = causal)).shared_bytes(shared_bytes);
    // SAFETY: the shapes are checked, and the plan that the kernel follows was just written from them.
    unsafe { stream.launch(kernel, batch.resident_grid(), &[(&raw const problem).cast()]) }
}

/// The gradients of [`attention`]. Unless heads are of 256, the last bits of that of `q` vary from run to run.
///
/// `scratch` is f32, of [`attention_scratch_shape`] or of `[heads, query tiles, 128 * (dim + 2)]`, which is no less.
#[expect(clippy::too_many_arguments)]
pub fn attention_backward(
    stream: &Stream,
    grad: &Tensor,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    out: &Tensor,
    log_sums: &Tensor,
    query_extent: Option<&Tensor>,
    key_extent: Option<&Tensor>,
    causal: bool,
    scale: f32,
    plan: &Tensor,
    scratch: &Tensor,
    grad_q: &Tensor,
    grad_k: &Tensor,
    grad_v: &Tensor,
) -> Result<()> {
    general_attention_backward(
        stream,
        grad,
        None,
        q,
        k,
        v,
        out,
        log_sums,
        query_extent,
        key_extent,
        None,
        causal,
        0,
        scale,
        plan,
        scratch,
        None,
        grad_q,
        grad_k,
        grad_v,
        None,
    )
}

/// The gradients of [`general_attention`]. `scratch` is as in [`attention_backward`].
///
/// Given `turns`, i32 `[attention_turns_size]`, they repeat to the bit. The kernels wait on what they write there, so
/// like `plan` it must not be touched during the call.
///
/// `grad_log_sums` is the gradient of `log_sums`, if that was used. `sink_shares` goes with `sinks`. It is shaped like
/// `log_sums`, and gets each query's share of its sink's gradient.
#[expect(clippy::too_many_arguments)]
pub fn general_attention_backward(
    stream: &Stream,
    grad: &Tensor,
    grad_log_sums: Option<&Tensor>,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    out: &Tensor,
    log_sums: &Tensor,
    query_extent: Option<&Tensor>,
    key_extent: Option<&Tensor>,
    sinks: Option<&Tensor>,
    causal: bool,
    window: usize,
    scale: f32,
    plan: &Tensor,
    scratch: &Tensor,
    turns: Option<&Tensor>,
    grad_q: &Tensor,
    grad_k: &Tensor,
    grad_v: &Tensor,
    sink_shares: Option<&Tensor>,
) -> Result<()> {
    let batch = Batch::new(stream, [q, k, v], [query_extent, key_extent], scale, plan, out, log_sums)?;
    let [sequences, rows, heads, dim] = batch.queries;
    let plan = batch.plan;
    let tiles = batch.plan.query_tiles as usize;
    let found = stream.strided::<4>("grad", grad, &[q.dtype])?;
    require!(found == out.shape(), "grad", "has shape {found:?}, and must have that of `out`");
    stream.expect("grad_log_sums", grad_log_sums, F32, [sequences, heads, rows])?;
    stream.expect("sinks", sinks, F32, [heads])?;
    require!(sinks.is_some() == sink_shares.is_some(), "sink_shares", "must be given with `sinks`, and only then");
    stream.expect("sink_shares", sink_shares, F32, [sequences, heads, rows])?;
    match scratch.shape().len() {
        3 => stream.expect("scratch", scratch, F32, [heads, tiles, TILE * (dim + 2)])?,
        _ => stream.expect("scratch", scratch, F32, attention_scratch_shape(batch.queries, batch.packed))?,
    }
    scratch.require_aligned("scratch")?;
    stream.expect("turns", turns, I32, [attention_turns_size(batch.queries, batch.packed)])?;
    batch.expect_dense("grad_q", grad_q, batch.queries)?;
    batch.expect_dense("grad_k", grad_k, batch.keys)?;
    batch.expect_dense("grad_v", grad_v, batch.values)?;

    let sums = scratch.address;
    let statistics = sums + 4 * sums_size(batch.queries, batch.packed) as u64;
    let grads = [grad_q, grad_k, grad_v];
    let pass = Backward { batch, q, k, v, grad, causal, window: reach(causal, window)?, scale, statistics, grads };
    let grad = View::new("grad", grad)?;
    pass.batch.write_plan()?;
    if let Some(shares) = sink_shares {
        stream.clear(shares)?;
    }
    // SAFETY: the shapes are checked, and the plan that the kernels follow was just written from them.
    unsafe {
        stream.launch(
            pass.batch.variant(kernel!("attention_prepare")),
            pass.query_blocks(),
            arguments![
                grad,
                out,
                log_sums,
                grad_log_sums,
                sinks,
                plan,
                statistics,
                sums,
                turns,
                sink_shares,
                rows,
                heads
            ],
        )?;
        if is_split(dim) { pass.run_split() } else { pass.run_fused(sums, turns) }
    }
}

/// [`attention`] for one query a sequence, not causal, and with nothing kept for a backward pass.
///
/// The masks are u8 `[batch, rows]`. A sequence's keys are split among up to 8 multiprocessors for each key head.
#[expect(clippy::too_many_arguments)]
pub fn attention_decode(
    stream: &Stream,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    query_mask: Option<&Tensor>,
    key_mask: Option<&Tensor>,
    scale: f32,
    out: &Tensor,
) -> Result<()> {
    const MOST_SPLITS: usize = 8; // the largest cluster that every Hopper card runs
    const LONG_SHARE: usize = 4096; // keys, enough to hide the cost of starting a block and merging its result

    let [queries @ [batch, rows, heads, dim], [_, keys, key_heads, _], _] = shapes(stream, [q, k, v], scale)?;
    require!(dim <= 128, "q", "has heads of {dim}, and decoding takes 64 or 128");
    require!(rows == 1, "q", "has {rows} queries a sequence, and must have one");
    stream.expect("query_mask", query_mask, U8, [batch, 1])?;
    stream.expect("key_mask", key_mask, U8, [batch, keys])?;
    stream.expect("out", out, q.dtype, queries)?;
    out.require_aligned("out")?;

    let group = heads / key_heads;
    let clusters = batch * key_heads * group.div_ceil(16);
    // One wave of blocks is fastest, and clusters leave some of the card unused. More waves even out padded lengths.
    let one_wave = stream.multiprocessors() * 7 / 8 / clusters;
    let evening = key_mask.map_or(0, |_| (keys / LONG_SHARE).min(4 * stream.multiprocessors() / clusters));
    let splits = 1 << one_wave.max(evening).clamp(1, MOST_SPLITS).ilog2();
    let kernel = kernel!("attention_decode", T = q.dtype, DIM = dim, VALUE_DIM = dim, SPLITS = splits);
    let kernel = kernel.shared_bytes(67 * 1024);
    let grid = Grid { blocks: clusters * splits, threads: 256, argument: "q" };
    let q = View::new("q", q)?;
    let k = View::new("k", k)?;
    let v = View::new("v", v)?;
    // SAFETY: the shapes are checked.
    unsafe {
        stream.launch(kernel, grid, arguments![q, k, v, query_mask, key_mask, out, keys, key_heads, group, scale])
    }
}

// These mirror `sequences.cuh`, `attention_plan.cu` and `attention_tiles.cuh`.
const TILE: usize = 128;
const SLAB: usize = 16;
const ENTRY_BYTES: usize = 80;
const PLAN_HEADER_BYTES: usize = 16;

#[derive(Clone, Copy)]
#[repr(C)]
struct Plan {
    tallies: u64,
    queries: u64,
    keys: u64,
    query_tiles: i32,
    key_tiles: i32,
    query_slabs: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Extent {
    mask: u64,
    bounds: u64,
    rows: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct TiledInput {
    map: TensorMap,
    view: View,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct View {
    data: u64,
    strides: [usize; 3],
}

pass_by_value!(Plan, Extent, TiledInput, View);

impl View {
    /// The tensor must have four dimensions.
    fn new(name: &'static str, tensor: &Tensor) -> Result<Self> {
        let shape = tensor.shape();
        let found = tensor.strides();
        let strides = [0, 1, 2].map(|i| if shape[i] == 1 { shape[3] } else { found[i] });
        let fits = found[3] == 1 && strides.iter().all(|stride| *stride > 0 && stride.is_multiple_of(8));
        require!(fits, name, "has strides {found:?}, which the kernels cannot follow: pass a contiguous copy");
        tensor.require_aligned(name)?;
        Ok(Self { data: tensor.address, strides })
    }
}

/// The checked arguments that both passes share.
struct Batch<'a> {
    stream: &'a Stream,
    dtype: DType,
    queries: [usize; 4],
    keys: [usize; 4],
    values: [usize; 4],
    extents: [Extent; 2],
    packed: Option<usize>,
    plan: Plan,
}

impl<'a> Batch<'a> {
    fn new(
        stream: &'a Stream,
        [q, k, v]: [&Tensor; 3],
        [query_extent, key_extent]: [Option<&Tensor>; 2],
        scale: f32,
        plan: &Tensor,
        out: &Tensor,
        log_sums: &Tensor,
    ) -> Result<Self> {
        let [queries @ [batch, rows, heads, _], keys @ [_, key_rows, _, _], values] = shapes(stream, [q, k, v], scale)?;
        stream.expect("log_sums", log_sums, F32, [batch, heads, rows])?;

        let (query_extent, packed) = extent(stream, "query_extent", query_extent, batch, rows)?;
        let (key_extent, packed_keys) = extent(stream, "key_extent", key_extent, batch, key_rows)?;
        require!(packed == packed_keys, "key_extent", "must pack as many sequences as `query_extent` does");
        let [query_tiles, key_tiles] = [rows, key_rows].map(|rows| attention_tiles(batch, rows, packed));
        require!(query_tiles.max(key_tiles).saturating_mul(heads) <= MAX_SIZE / 16, "q", "is too large: split it");
        stream.expect("plan", plan, I32, [attention_plan_size(query_tiles, key_tiles)])?;
        plan.require_aligned("plan")?;
        let table = plan.address + PLAN_HEADER_BYTES as u64;
        let plan = Plan {
            tallies: plan.address,
            queries: table,
            keys: table + (ENTRY_BYTES * query_tiles) as u64,
            query_tiles: query_tiles.raw(),
            key_tiles: key_tiles.raw(),
            query_slabs: pieces(SLAB, batch, rows, packed).raw(),
        };

        let extents = [query_extent, key_extent];
        let this = Self { stream, dtype: q.dtype, queries, keys, values, extents, packed, plan };
        this.expect_dense("out", out, [batch, rows, heads, values[3]])?;
        Ok(this)
    }

    fn expect_dense(&self, name: &'static str, tensor: &Tensor, shape: [usize; 4]) -> Result<()> {
        self.stream.expect(name, tensor, self.dtype, shape)?;
        tensor.require_aligned(name)
    }

    /// A tensor of four dimensions, to be read `rows` rows of one head at a time.
    fn source(&self, name: &'static str, tensor: &Tensor, rows: usize) -> Result<TiledInput> {
        let shape = tensor.shape();
        let view = View::new(name, tensor)?;
        let [batch, row, head] = view.strides;
        let sizes = [shape[3], shape[1], shape[2], shape[0]];
        let map = self.stream.tensor_map(tensor.address, &sizes, &[row, head, batch], &[64, rows as u32, 1, 1])?;
        Ok(TiledInput { map, view })
    }

    fn write_plan(&self) -> Result<()> {
        let sequences = self.packed.map_or(self.queries[0], |sequences| sequences + 2);
        let grid = Grid { blocks: sequences, threads: 1024, argument: "q" };
        let [queries, keys] = self.extents;
        // SAFETY: the extents and the plan's size are checked against the same shapes.
        unsafe { self.stream.launch(kernel!("attention_plan"), grid, arguments![queries, keys, self.plan]) }
    }

    fn variant(&self, kernel: Kernel) -> Kernel {
        kernel.define("T", self.dtype).define("DIM", self.queries[3]).define("VALUE_DIM", self.values[3])
    }

    fn resident_grid(&self) -> Grid {
        Grid { blocks: self.stream.multiprocessors(), threads: 384, argument: "stream" }
    }
}

/// The backward pass's arguments, checked.
struct Backward<'a> {
    batch: Batch<'a>,
    q: &'a Tensor<'a>,
    k: &'a Tensor<'a>,
    v: &'a Tensor<'a>,
    grad: &'a Tensor<'a>,
    causal: bool,
    window: usize,
    scale: f32,
    statistics: u64,
    grads: [&'a Tensor<'a>; 3],
}

impl Backward<'_> {
    /// One kernel for all three gradients, which adds up the queries' in `sums`.
    ///
    /// # Safety
    ///
    /// The plan must be written, and `attention_prepare` queued with these `sums` and `turns`.
    unsafe fn run_fused(&self, sums: u64, turns: Option<&Tensor>) -> Result<()> {
        #[repr(C)]
        struct Problem {
            sources: [TiledInput; 4],
            plan: Plan,
            scratch: [u64; 3],
            outputs: [u64; 3],
            sizes: [i32; 5],
            scale: f32,
        }

        let Batch { stream, queries: [_, rows, heads, _], keys: [_, key_rows, key_heads, _], plan, .. } = self.batch;
        let problem = Problem {
            sources: self.sources(self.block(), TILE)?,
            plan,
            scratch: [self.statistics, sums, turns.raw()],
            outputs: self.grads.map(Argument::raw),
            sizes: [rows, key_rows, key_heads, heads / key_heads, self.window].map(Argument::raw),
            scale: self.scale,
        };
        let backward = kernel!("attention_backward", CAUSAL = self.causal, ORDERED = turns.is_some());
        let backward = self.batch.variant(backward).shared_bytes(227 * 1024);
        let finish = self.batch.variant(kernel!("attention_finish"));
        let [grad_q, ..] = self.grads;
        // SAFETY: the shapes are checked, and the rest is the caller's promise.
        unsafe {
            stream.launch(backward, self.batch.resident_grid(), &[(&raw const problem).cast()])?;
            stream.launch(finish, self.query_blocks(), arguments![sums, turns, plan, grad_q, rows, heads, self.scale])
        }
    }

    /// One kernel for the gradients of keys and values, and one for the queries'.
    ///
    /// # Safety
    ///
    /// The plan must be written, and `attention_prepare` queued.
    unsafe fn run_split(&self) -> Result<()> {
        const KEYS: usize = 64;

        #[repr(C)]
        struct Problem<const OUTPUTS: usize> {
            sources: [TiledInput; 4],
            plan: Plan,
            statistics: u64,
            outputs: [u64; OUTPUTS],
            sizes: [i32; 4],
            scale: f32,
        }

        let Batch { stream, queries: [_, rows, heads, _], keys: [_, key_rows, key_heads, _], plan, .. } = self.batch;
        let [grad_q, grad_k, grad_v] = self.grads.map(Argument::raw);
        let for_keys = Problem {
            sources: self.sources(self.block(), KEYS)?,
            plan,
            statistics: self.statistics,
            outputs: [grad_k, grad_v],
            sizes: [key_rows, key_heads, heads / key_heads, self.window].map(Argument::raw),
            scale: self.scale,
        };
        let for_queries = Problem {
            sources: self.sources(TILE, KEYS)?,
            plan,
            statistics: self.statistics,
            outputs: [grad_q],
            sizes: [rows, heads, heads / key_heads, self.window].map(Argument::raw),
            scale: self.scale,
        };
        let variant = |kernel: Kernel| self.batch.variant(kernel).define("CAUSAL", self.causal);
        let keys = variant(kernel!("attention_backward_keys")).shared_bytes(210 * 1024);
        let queries = variant(kernel!("attention_backward_queries")).shared_bytes(226 * 1024);
        // SAFETY: the shapes are checked, and the rest is the caller's promise.
        unsafe {
            stream.launch(keys, self.batch.resident_grid(), &[(&raw const for_keys).cast()])?;
            stream.launch(queries, self.batch.resident_grid(), &[(&raw const for_queries).cast()])
        }
    }

    /// `q`, `k`, `v` and `grad`, to be read this many queries and keys at a time.
    fn sources(&self, queries: usize, keys: usize) -> Result<[TiledInput; 4]> {
        Ok([
            self.batch.source("q", self.q, queries)?,
            self.batch.source("k", self.k, keys)?,
            self.batch.source("v", self.v, keys)?,
            self.batch.source("grad", self.grad, queries)?,
        ])
    }

    /// The queries in a block.
    fn block(&self) -> usize {
        if self.batch.queries[3] == 64 { 128 } else { 64 }
    }

    fn query_blocks(&self) -> Grid {
        let blocks = self.batch.plan.query_tiles as usize * TILE / self.block() * self.batch.queries[2];
        Grid { blocks, threads: 256, argument: "q" }
    }
}

/// Whether heads of this size are too wide for the backward pass to be one kernel.
fn is_split(dim: usize) -> bool {
    dim == 256
}

/// The floats in which the backward pass adds up the gradient of queries of this shape.
fn sums_size([batch, rows, heads, dim]: [usize; 4], packed: Option<usize>) -> usize {
    if is_split(dim) { 0 } else { heads * pieces(SLAB, batch, rows, packed) * SLAB * dim }
}

/// The most keys that a query sees under a causal mask.
fn reach(causal: bool, window: usize) -> Result<usize> {
    require!(causal || window == 0, "window", "is {window}, which needs `causal`");
    Ok(if window == 0 { MAX_SIZE } else { window.min(MAX_SIZE) })
}

/// The checked shapes of `q`, `k` and `v`.
fn shapes(stream: &Stream, [q, k, v]: [&Tensor; 3], scale: f32) -> Result<[[usize; 4]; 3]> {
    stream.require_hopper()?;
    let queries @ [batch, _, heads, dim] = stream.strided("q", q, DType::HALVES)?;
    let keys @ [key_batch, key_rows, key_heads, key_dim] = stream.strided("k", k, &[q.dtype])?;
    require!([64, 128, 192, 256].contains(&dim), "q", "has heads of {dim}, and the kernels take 64, 128, 192 or 256");
    require!(q.elements() > 0 && heads <= 1 << 16, "q", "has shape {queries:?}: it is empty or has too many heads");
    let fits = (key_batch, key_dim) == (batch, dim) && key_rows > 0 && heads.is_multiple_of(key_heads);
    require!(fits, "k", "has shape {keys:?}, and must have [{batch}, 1 or more, a divisor of {heads}, {dim}]");
    let values = stream.strided("v", v, &[q.dtype])?;
    let wanted = [batch, key_rows, key_heads, if dim == 192 { 128 } else { dim }];
    require!(values == wanted, "v", "has shape {values:?}, and must have {wanted:?}");
    require!(scale.is_normal() && scale > 0.0, "scale", "is {scale}, and must be positive and finite");
    Ok([queries, keys, values])
}

/// Enough pieces of `size` rows that no two sequences share one.
fn pieces(size: usize, batch: usize, rows: usize, packed: Option<usize>) -> usize {
    packed.map_or(batch * rows.div_ceil(size), |sequences| rows / size + sequences + 2)
}

/// The extent, and its number of sequences if it packs them.
fn extent(
    stream: &Stream,
    name: &'static str,
    tensor: Option<&Tensor>,
    batch: usize,
    rows: usize,
) -> Result<(Extent, Option<usize>)> {
    let all = Extent { mask: 0, bounds: 0, rows: rows.raw() };
    let Some(tensor) = tensor else { return Ok((all, None)) };
    if tensor.dtype == U8 {
        stream.expect(name, tensor, U8, [batch, rows])?;
        return Ok((Extent { mask: tensor.address, ..all }, None));
    }
    let [bounds] = stream.shape(name, tensor, &[U8, I32])?;
    require!(bounds > 0 && batch == 1, name, "packs sequences, so it must have an entry, and `q` a batch of one");
    Ok((Extent { bounds: tensor.address, ..all }, Some(bounds - 1)))
}
