// How the attention kernels take their work, and move tiles in and out. Defines: T, DIM, VALUE_DIM.
#pragma once
#include "sequences.cuh"
#include "wgmma.cuh"

constexpr bool SPLIT = DIM == 256;  // such heads have a backward pass of their own, in two kernels
constexpr int MULTIPLYING_WARPS = 8;

// A weight is 2 ^ (score * scale - reference), where the reference comes from the row's largest such product, rounded.
// A fused multiply-add would leave that rounding in the exponent, so beyond this size every product is rounded first.
constexpr float LARGE_SCORE = 4096.f;

inline bool is_large(float scaled) { return fabsf(scaled) > LARGE_SCORE && fabsf(scaled) < INFINITY; }

template <int COUNT> void scale_and_round(float (&scores)[COUNT], float scale) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) scores[i] = __fmul_rn(scores[i], scale);
}

// The backward pass takes queries in blocks. Unless it is SPLIT, a block's gradient makes one 64 x PART product for
// each warpgroup. It reads two statistics for each query, which are stored block by block.
constexpr int BLOCK = DIM == 64 ? 128 : 64, PART = DIM == 192 ? 96 : 64;
struct alignas(16) BlockStatistics { float log_sums[BLOCK], dots[BLOCK]; };  // a dot is grad . out

inline i64 block_index(const Plan& plan, int head, int tile, int block) {
  return (i64(head) * plan.query_tiles + tile) * (TILE / BLOCK) + block;
}

// One statistic, for the queries of a lane's sums, where those are the columns.
struct PerQuery {
  float2 pairs[BLOCK / 8];

  void read(const float (&values)[BLOCK]) {
#pragma unroll
    for (int j = 0; j < BLOCK / 8; ++j) pairs[j] = reinterpret_cast<const float2*>(values)[4 * j + lane_index() % 4];
  }

  float operator[](int sum) const { return sum % 2 ? pairs[sum / 4].y : pairs[sum / 4].x; }
};

// The backward pass sums the queries' gradient in fp32, in wgmma's own layout. The sums are [heads, DIM / PART, slabs],
// so a short sequence takes no whole block. Of 192 columns, a part has its own panel and half of the third.
struct SlabSums { float4 parts[PART / 8][32]; };
constexpr int PATCH_BYTES = sizeof(SlabSums);  // each multiplying warp's own shared memory

inline int slab_index(const Plan& plan, int head, int slab) { return head * (DIM / PART) * plan.query_slabs + slab; }

// A multiplying warp's part of a block of the queries' gradient.
inline int slab_of(int warp) { return warp % (BLOCK / SLAB); }
inline int panel_of(int warp) { return warp / (BLOCK / SLAB); }
inline int sums_offset(const Plan& plan, int warp) { return panel_of(warp) * plan.query_slabs + slab_of(warp); }

// A tensor of [batch, rows, heads, DIM or VALUE_DIM].
struct View {
  const T* data;
  i64 batch_stride, row_stride, head_stride;

  const T* at(int batch, int row, int head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

struct TiledInput {
  TensorMap map;
  View view;
};

// One live tile of one head.
struct Assignment {
  Sequence sequence;
  int tile, head;
};

// An assignment, as the loading warp posts it to the multiplying ones.
struct Work {
  Bits real;
  int batch, head, row, count;
  int steps;  // tiles of keys, or in the backward pass blocks of queries; negative once the work is done
};

// Hands a loading warp its tiles of queries, or of keys. A sequence has a ticket for each tile and head, the live
// ones first. A few heads at a time go through their tiles together, so that they share L2 and the last tiles to
// start are the short ones.
//
// A block's first ticket is its own number, unless blocks WAIT for those with earlier tickets. Then only a block
// that runs may hold one, since the card need not have room for all at once.
template <bool KEYS, bool WAIT = false> class Queue {
  const Plan& plan;
  const u32 heads, together, reserved = WAIT ? 0 : gridDim.x;
  int taken = blockIdx.x - reserved;

 public:
  Queue(const Plan& plan, int heads, int together = 4) : plan(plan), heads(heads), together(together) {
    if (WAIT) ask();
  }

  // Call this once between two `next`s, early enough to hide its latency.
  void ask() { if (lane_index() == 0) taken = take_ticket(&plan.tallies->tickets[KEYS]); }

  bool next(Assignment& out) {
    for (;; ask()) {
      const u32 ticket = reserved + uniform(taken);
      if (ticket >= (KEYS ? plan.key_tiles : plan.query_tiles) * heads) return false;
      out.sequence = (KEYS ? plan.keys : plan.queries)[ticket / heads].sequence;
      const Span& span = KEYS ? out.sequence.keys : out.sequence.queries;
      const u32 index = ticket - span.tile * heads, live = span.end_live() - span.first_live();
      if (index < live * heads) {
        const u32 first_head = index / (together * live) * together;
        const u32 width = min(together, heads - first_head), inner = index - first_head * live;
        out.tile = KEYS ? span.first_live() + inner / width : span.end_live() - 1 - inner / width;
        out.head = first_head + inner % width;
        return true;
      }
      if (lane_index() == 0) atomicMax(&plan.tallies->tickets[KEYS], int((span.tile + span.tiles) * heads - reserved));
    }
  }
};

// A spare warp of each block calls `clear(batch, row)` for each row outside the live tiles.
template <bool KEYS, class Clear> void sweep(const Plan& plan, Clear clear) {
  constexpr int SLABS = TILE / SLAB;
  const int slabs = (KEYS ? plan.key_tiles : plan.query_tiles) * SLABS;
  for (int slab = blockIdx.x; slab < slabs; slab += gridDim.x) {
    const Sequence& sequence = (KEYS ? plan.keys : plan.queries)[slab / SLABS].sequence;
    const Span span = KEYS ? sequence.keys : sequence.queries;
    const int first = (slab - span.tile * SLABS) * SLAB, batch = sequence.batch;
    if (first / TILE >= span.first_live() && first / TILE < span.end_live()) continue;
#pragma unroll 1
    for (int row = first; row < min(first + SLAB, span.length); ++row) clear(batch, span.origin + row);
  }
}

inline void clear_row(T* tensor, i64 row, int width) {
#pragma unroll 2
  for (int i = lane_index() * 8; i < width; i += 32 * 8) store_streaming(tensor + row * width + i, {});
}

template <int ROWS, int WIDTH = DIM> using Panels = u8[WIDTH / 64][ROWS * ROW_BYTES];

// A warp loads ROWS rows. Those that are not real become zeros and are never read, since they may hold anything.
// Unless all are real, they come by `copy_16`, and wgmma needs a fence.
template <int ROWS, int WIDTH = DIM>
void load_rows(Panels<ROWS, WIDTH>& to, const TiledInput& source, Barrier& full, int batch, int row, int head,
               Bits real) {
  if (real.all()) {
    if (!elect()) return;
    full.expect(sizeof(to));
#pragma unroll
    for (int i = 0; i < WIDTH / 64; ++i) load_box(shared_address(to[i]), source.map, full, i * 64, row, head, batch);
    return;
  }
  const int chunk = lane_index() % 8;
  const T* from = source.view.at(batch, row + lane_index() / 8, head) + chunk * 8;
#pragma unroll 2
  for (int r = lane_index() / 8; r < ROWS; r += 4, from += 4 * source.view.row_stride)
#pragma unroll
    for (int i = 0; i < WIDTH / 64; ++i) copy_16(shared_address(to[i]) + swizzled(r, chunk), from + i * 64, real[r]);
  full.expect_copies();
}

// That fence, in the loading warp. It runs ahead, so it can better afford to wait than the multiplying ones to branch.
inline void publish_rows(Bits real) {
  if (real.all()) return;
  wait_for_copies();
  publish_shared();
}

// Where a warp's 16 rows go.
template <int WIDTH = DIM> struct Rows {
  T* data;
  int stride;
  int count;  // how many exist
  u32 real;   // a bit for each; the others get zeros

  Rows(T* tensor, int heads, i64 tile_row, int head, int tile_count, Bits tile_real, int first)
      : data(tensor + ((tile_row + first) * heads + head) * WIDTH), stride(heads * WIDTH), count(tile_count - first),
        real((first < 64 ? tile_real.low : tile_real.high) >> first % 64) {}

  void clear() const {
#pragma unroll
    for (int i = lane_index(); i < 16 * WIDTH / 8; i += 32)
      if (i / (WIDTH / 8) < count) store(data + i64(i / (WIDTH / 8)) * stride + i % (WIDTH / 8) * 8, Vector<T, 8>{});
  }

  // Writes sums in wgmma's layout, the upper and lower row of each lane times its own factor, through `patch`.
  template <int COUNT> void write(const float (&sums)[COUNT], float upper, float lower, u32 patch) const {
    constexpr int CHUNKS = COUNT / 4;
    const int lane = lane_index();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < CHUNKS; j += 2) {
      const auto pair = [&](int i, float by) { return pack<T>(sums[4 * j + i] * by, sums[4 * j + i + 1] * by); };
      store_matrices(patch + swizzled(lane % 16, j + lane / 16, CHUNKS * 16), pair(0, upper), pair(2, lower),
                     pair(4, upper), pair(6, lower));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i += 32 / CHUNKS) {
      const int row = i + lane / CHUNKS, chunk = lane % CHUNKS;
      const auto value = load_shared(patch + swizzled(row, chunk, CHUNKS * 16));
      if (row < count) store(data + i64(row) * stride + chunk * 8, real >> row & 1 ? value : Vector<T, 8>{});
    }
  }

  // The same, where there is no room for patches. Neighbouring lanes trade pairs, so that stores fill whole sectors.
  template <int COUNT> void write(const float (&sums)[COUNT], float upper, float lower) const {
    const int lane = lane_index();
    const bool odd = lane % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + 8 * half;
      const float by = half ? lower : upper;
      T* to = data + i64(row) * stride + odd * 8 + lane % 4 / 2 * 4;
#pragma unroll
      for (int j = 0; j < COUNT / 8; ++j) {
        const auto pair = [&](int i) { return pack<T>(sums[8 * j + i] * by, sums[8 * j + i + 1] * by); };
        const u32 left = pair(2 * half), right = pair(4 + 2 * half);
        const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
        const Vector<T, 4> value = {odd ? traded : left, odd ? right : traded};
        if (row < count) store(to + 16 * j, real >> row & 1 ? value : Vector<T, 4>{});
      }
    }
  }
};

// The bits of a block of ROWS rows, given those of its tile, in a form that `load_rows` takes.
template <int ROWS = BLOCK> Bits block_bits(Bits tile, int block) {
  if (ROWS == TILE) return tile;
  const u64 half = block % 2 ? tile.high : tile.low;
  return {half, half};
}

// The block of queries that this thread block stands for, in the kernels before and after the backward pass.
struct QueryBlock {
  Bits real;
  i64 index;
  int batch, head, row, count;
  int sums;   // where those of its first slab are
  bool live;  // whether its tile is

  QueryBlock(const Plan& plan, int heads) {
    const int tile = blockIdx.x / heads / (TILE / BLOCK), block = blockIdx.x / heads % (TILE / BLOCK);
    const Entry entry = plan.queries[tile];
    const Span span = entry.sequence.queries;
    const int start = (tile - span.tile) * TILE + block * BLOCK;
    batch = entry.sequence.batch;
    head = blockIdx.x % heads;
    row = span.origin + start;
    count = span.length - start;
    real = block_bits(entry.real, block);
    index = block_index(plan, head, tile, block);
    sums = slab_index(plan, head, span.slab + start / SLAB);
    live = tile - span.tile >= span.first_live() && tile - span.tile < span.end_live();
  }
};
