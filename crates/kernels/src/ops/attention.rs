//! Attention on Hopper.
//!
//! `q` is `[batch, query rows, heads, dim]`, and `k` and `v` `[batch, key rows, key heads, dim]`, where `dim` is 64
//! or 128 and `heads` a multiple of `key heads`. These three and `grad` may be views whose strides are positive
//! multiples of 8, with a last one of 1.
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
    let sums = pieces(SLAB, batch, rows, packed) * SLAB * dim / WIDTH;
    [heads * (sums + attention_tiles(batch, rows, packed)), WIDTH]
}

/// `softmax(scale * q k^T) v` into `out`, shaped like `q`. `scale` must be positive.
///
/// `log_sums`, f32 `[batch, heads, query rows]`, gets what the backward pass needs of the softmax.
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
    #[repr(C)]
    struct Problem {
        sources: [Source; 3],
        plan: Plan,
        outputs: [u64; 2],
        sizes: [i32; 3],
        scale: f32,
    }

    let batch = Batch::new(stream, [q, k, v], [query_extent, key_extent], scale, plan, out, log_sums)?;
    let [_, rows, heads, _] = batch.queries;
    let problem = Problem {
        sources: [batch.source("q", q, TILE)?, batch.source("k", k, TILE)?, batch.source("v", v, TILE)?],
        plan: batch.plan,
        outputs: [out.address, log_sums.address],
        sizes: [rows, heads, heads / batch.keys[2]].map(Argument::raw),
        scale,
    };
    batch.write_plan()?;
    let kernel = batch.variant(kernel!("attention", CAUSAL = causal)).shared_bytes(193 * 1024);
    // SAFETY: the shapes are checked, and the plan that the kernel follows was just written from them.
    unsafe { stream.launch(kernel, batch.resident_grid(), &[(&raw const problem).cast()]) }
}

/// The gradients of [`attention`]. That of `q` is summed atomically, so its last bits vary from run to run.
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
    #[repr(C)]
    struct Problem {
        sources: [Source; 4],
        plan: Plan,
        statistics: u64,
        sums: u64,
        outputs: [u64; 3],
        sizes: [i32; 4],
        scale: f32,
    }

    let batch = Batch::new(stream, [q, k, v], [query_extent, key_extent], scale, plan, out, log_sums)?;
    let ([_, rows, heads, dim], [_, key_rows, key_heads, _]) = (batch.queries, batch.keys);
    let (plan, tiles, slabs) = (batch.plan, batch.plan.query_tiles as usize, batch.plan.query_slabs as usize);
    let found = stream.strided("grad", grad, &[q.dtype])?;
    require!(found == batch.queries, "grad", "has shape {found:?}, and must have that of `q`");
    match scratch.shape().len() {
        3 => stream.expect("scratch", scratch, F32, [heads, tiles, TILE * (dim + 2)])?,
        _ => stream.expect("scratch", scratch, F32, attention_scratch_shape(batch.queries, batch.packed))?,
    }
    scratch.require_aligned("scratch")?;
    batch.expect_dense("grad_q", grad_q, batch.queries)?;
    batch.expect_dense("grad_k", grad_k, batch.keys)?;
    batch.expect_dense("grad_v", grad_v, batch.keys)?;

    let block = 2 * 64 * 64 / dim;
    let (sums, statistics) = (scratch.address, scratch.address + (4 * heads * slabs * SLAB * dim) as u64);
    let grad = batch.source("grad", grad, block)?;
    let problem = Problem {
        sources: [batch.source("q", q, block)?, batch.source("k", k, TILE)?, batch.source("v", v, TILE)?, grad],
        plan,
        statistics,
        sums,
        outputs: [grad_q.address, grad_k.address, grad_v.address],
        sizes: [rows, key_rows, key_heads, heads / key_heads].map(Argument::raw),
        scale,
    };
    let prepare = batch.variant(kernel!("attention_prepare"));
    let backward = batch.variant(kernel!("attention_backward", CAUSAL = causal)).shared_bytes(227 * 1024);
    let finish = batch.variant(kernel!("attention_finish"));
    let blocks = || Grid { blocks: tiles * TILE / block * heads, threads: 256, argument: "q" };
    batch.write_plan()?;
    // SAFETY: the shapes are checked, and the plan that the kernels follow was just written from them.
    unsafe {
        stream.launch(prepare, blocks(), arguments![grad, out, log_sums, plan, statistics, sums, rows, heads])?;
        stream.launch(backward, batch.resident_grid(), &[(&raw const problem).cast()])?;
        stream.launch(finish, blocks(), arguments![sums, plan, grad_q, rows, heads, scale])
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
    const LONG_SHARE: usize = 4096; // keys, beside which starting a block and merging its result cost little

    let [queries @ [batch, rows, heads, dim], [_, keys, key_heads, _]] = shapes(stream, [q, k, v], scale)?;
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
    let kernel = kernel!("attention_decode", T = q.dtype, DIM = dim, SPLITS = splits).shared_bytes(67 * 1024);
    let grid = Grid { blocks: clusters * splits, threads: 256, argument: "q" };
    let (q, k, v) = (View::new("q", q)?, View::new("k", k)?, View::new("v", v)?);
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
struct Source {
    map: TensorMap,
    view: View,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct View {
    data: u64,
    strides: [usize; 3],
}

pass_by_value!(Plan, Extent, Source, View);

impl View {
    /// Of a tensor with four dimensions.
    fn new(name: &'static str, tensor: &Tensor) -> Result<Self> {
        let (shape, found) = (tensor.shape(), tensor.strides());
        let strides = [0, 1, 2].map(|i| if shape[i] == 1 { shape[3] } else { found[i] });
        let fits = found[3] == 1 && strides.iter().all(|stride| *stride > 0 && stride.is_multiple_of(8));
        require!(fits, name, "has strides {found:?}, which the kernels cannot follow: pass a contiguous copy");
        tensor.require_aligned(name)?;
        Ok(Self { data: tensor.address, strides })
    }
}

/// What both passes share, checked.
struct Batch<'a> {
    stream: &'a Stream,
    dtype: DType,
    queries: [usize; 4],
    keys: [usize; 4],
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
        let [queries @ [batch, rows, heads, _], keys @ [_, key_rows, _, _]] = shapes(stream, [q, k, v], scale)?;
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

        let this = Self { stream, dtype: q.dtype, queries, keys, extents: [query_extent, key_extent], packed, plan };
        this.expect_dense("out", out, queries)?;
        Ok(this)
    }

    fn expect_dense(&self, name: &'static str, tensor: &Tensor, shape: [usize; 4]) -> Result<()> {
        self.stream.expect(name, tensor, self.dtype, shape)?;
        tensor.require_aligned(name)
    }

    /// A tensor of four dimensions, to be read `rows` rows of one head at a time.
    fn source(&self, name: &'static str, tensor: &Tensor, rows: usize) -> Result<Source> {
        let (shape, view) = (tensor.shape(), View::new(name, tensor)?);
        let [batch, row, head] = view.strides;
        let sizes = [shape[3], shape[1], shape[2], shape[0]];
        let map = self.stream.tensor_map(tensor.address, &sizes, &[row, head, batch], &[64, rows as u32, 1, 1])?;
        Ok(Source { map, view })
    }

    fn write_plan(&self) -> Result<()> {
        let sequences = self.packed.map_or(self.queries[0], |sequences| sequences + 2);
        let (grid, [queries, keys]) = (Grid { blocks: sequences, threads: 1024, argument: "q" }, self.extents);
        // SAFETY: the extents and the plan's size are checked against the same shapes.
        unsafe { self.stream.launch(kernel!("attention_plan"), grid, arguments![queries, keys, self.plan]) }
    }

    fn variant(&self, kernel: Kernel) -> Kernel {
        kernel.define("T", self.dtype).define("DIM", self.queries[3])
    }

    fn resident_grid(&self) -> Grid {
        Grid { blocks: self.stream.multiprocessors(), threads: 384, argument: "stream" }
    }
}

/// The checked shapes of `q` and of `k`.
fn shapes(stream: &Stream, [q, k, v]: [&Tensor; 3], scale: f32) -> Result<[[usize; 4]; 2]> {
    stream.require_hopper()?;
    let queries @ [batch, _, heads, dim] = stream.strided("q", q, DType::HALVES)?;
    let keys @ [key_batch, key_rows, key_heads, key_dim] = stream.strided("k", k, &[q.dtype])?;
    require!(dim == 64 || dim == 128, "q", "has heads of {dim}, and the kernels take 64 or 128");
    require!(q.elements() > 0 && heads <= 1 << 16, "q", "has shape {queries:?}: it is empty or has too many heads");
    let fits = (key_batch, key_dim) == (batch, dim) && key_rows > 0 && heads.is_multiple_of(key_heads);
    require!(fits, "k", "has shape {keys:?}, and must have [{batch}, 1 or more, a divisor of {heads}, {dim}]");
    let values = stream.strided("v", v, &[q.dtype])?;
    require!(values == keys, "v", "has shape {values:?}, and must have that of `k`");
    require!(scale.is_normal() && scale > 0.0, "scale", "is {scale}, and must be positive and finite");
    Ok([queries, keys])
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
