// Attention's forward pass on Hopper. A block stays resident and takes 128 queries of one head at a time. One warp
// loads, and two warpgroups take 64 queries each. They drift apart by themselves, so that one's softmax runs under
// the other's products. Defines: T, DIM, CAUSAL, SHARED_BYTES.
#include "attention_tiles.cuh"

constexpr int STAGES = 256 / DIM;

struct Problem {
  Source q, k, v;
  Plan plan;
  T* out;
  float* log_sums;  // [batch, heads, rows], to base 2; infinite for a query that sees no key
  int rows, heads, group;
  float scale;
};

struct KeyTile {
  Bits real;
  int masked, diagonal;
};

struct Shared {
  Panels<TILE> q, k[STAGES], v[STAGES];
  u8 patches[MULTIPLYING_WARPS][PATCH_BYTES];
  Work work;
  KeyTile key_tiles[STAGES];
  Barrier q_full, q_empty, k_full[STAGES], k_empty[STAGES], v_full[STAGES], v_empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

inline void produce(Shared& shared, const Problem& p) {
  Ring<1> works;
  Ring<STAGES> ring;
  Queue<false> queue(p.plan, p.heads);

  const auto post = [&](const Work& work) {
    shared.q_empty.wait(!works.parity());
    if (lane_index() == 0) shared.work = work;
    if (work.steps > 0) load_rows<TILE>(shared.q, p.q, shared.q_full, work.batch, work.row, work.head, work.real);
    shared.q_full.arrive_as_warp();
    works.advance();
  };

  for (Assignment assignment; queue.next(assignment);) {
    const auto [sequence, tile, head] = assignment;
    const auto [batch, queries, keys] = sequence;
    const Bits real = p.plan.queries[queries.tile + tile].real;
    const int end = CAUSAL ? min(keys.end_live(), tile + 1) : keys.end_live();
    const int steps = uniform(real.none() ? 0 : max(end - keys.first_live(), 0));
    const Work work = {real, batch, head, queries.origin + tile * TILE, queries.length - tile * TILE, steps};
    if (steps == 0) {
      queue.ask();
      post(work);
    }

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int stage = ring.stage(), key_tile = end - 1 - step, row = keys.origin + key_tile * TILE;
      const Bits real_keys = p.plan.keys[keys.tile + key_tile].real;
      const bool diagonal = CAUSAL && key_tile == tile;
      if (step + 1 == steps) queue.ask();
      shared.k_empty[stage].wait(!ring.parity());
      if (lane_index() == 0) shared.key_tiles[stage] = {real_keys, diagonal || !real_keys.all(), diagonal};
      load_rows<TILE>(shared.k[stage], p.k, shared.k_full[stage], batch, row, head / p.group, real_keys);
      if (step > 0) publish_rows(real_keys);
      shared.k_full[stage].arrive_as_warp();
      if (step == 0) post(work);
      shared.v_empty[stage].wait(!ring.parity());
      load_rows<TILE>(shared.v[stage], p.v, shared.v_full[stage], batch, row, head / p.group, real_keys);
      if (step > 0) publish_rows(real_keys);
      shared.v_full[stage].arrive_as_warp();
    }
  }
  post({{}, 0, 0, 0, 0, -1});
  wait_for_copies();
}

inline void clear_padding(const Problem& p) {
  sweep<false>(p.plan, [&](i64 batch, int row) {
    clear_row(p.out, batch * p.rows + row, p.heads);
    for (int head = lane_index(); head < p.heads; head += 32)
      p.log_sums[(batch * p.heads + head) * p.rows + row] = INFINITY;
  });
}

// `row` is the lane's upper query, within the tile.
inline void hide_keys(float (&scores)[64], const KeyTile& tile, int row) {
#pragma unroll
  for (int word = 0; word < 4; ++word)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 visible = tile.real.word(word);
      if (CAUSAL && tile.diagonal) visible &= __funnelshift_lc(~0u, 0, max(row + 8 * half + 1 - 32 * word, 0));
      visible >>= lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (!(visible >> (i / 2 * 8 + i % 2) & 1)) scores[16 * word + i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
}

// The running softmax of a lane's two rows.
struct Softmax {
  // A row's reference moves only when a score passes it by this many powers of 2, so sums seldom need correcting.
  static constexpr float SLACK = 6.f;
  float references[2] = {-INFINITY, -INFINITY}, totals[2] = {}, corrections[2];

  void exponentiate(float (&scores)[64], float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < 64; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float largest = __fmul_rn(lane_max<4>(fmaxf(even, odd)), scale), old = references[half];
      const bool moves = largest > old + SLACK;
      corrections[half] = moves ? fast_exp2(old - largest) : 1.f;
      references[half] = moves ? largest : old;
      totals[half] *= corrections[half];
    }
    if (__any_sync(ALL_LANES, is_large(references[0]) || is_large(references[1]))) {
      scale_and_round(scores, scale);
      scale = 1.f;
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const float reference = references[i / 2 % 2];
      totals[i / 2 % 2] += scores[i] = fast_exp2(scores[i] * scale - (reference == -INFINITY ? 0.f : reference));
    }
  }

  void correct(float (&sums)[DIM / 2]) const {
    if (!__any_sync(ALL_LANES, corrections[0] != 1.f || corrections[1] != 1.f)) return;
#pragma unroll
    for (int i = 0; i < DIM / 2; ++i) sums[i] *= corrections[i / 2 % 2];
  }
};

inline void consume(Shared& shared, const Problem& p) {
  const int warp = uniform(threadIdx.x / 32) - 4, lane = lane_index(), row = warp * 16 + lane / 4;
  const float scale = p.scale * LOG2_E;
  Ring<STAGES> keys, values;

  for (Ring<1> works;; works.advance()) {
    shared.q_full.wait(works.parity());
    const Work work = shared.work;
    const int steps = uniform(work.steps);
    if (steps < 0) break;
    const Rows out(p.out, p.heads, i64(work.batch) * p.rows + work.row, work.head, work.count, work.real, warp * 16);
    float* log_sums = p.log_sums + (i64(work.batch) * p.heads + work.head) * p.rows + work.row + warp * 16;
    if (steps == 0) {
      shared.q_empty.arrive_as_warp();
      out.clear();
      if (lane < min(out.count, 16)) log_sums[lane] = INFINITY;
      continue;
    }

    u32 q[DIM / 4];
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i)
      load_matrices(shared_address(shared.q[i / 4]) + swizzled(warp * 16 + lane % 16, i % 4 * 2 + lane / 16), q[4 * i],
                    q[4 * i + 1], q[4 * i + 2], q[4 * i + 3]);

    float scores[64], sums[DIM / 2] = {};
    u32 weights[32];
    Softmax softmax;
    const auto start_scores = [&] {
      multiply<DIM>(scores, q, Operand<K_MAJOR>(shared_address(shared.k[keys.stage()]), TILE * ROW_BYTES), false);
    };
    const auto finish_scores = [&](int masked) {
      pin(scores);
      if (masked) hide_keys(scores, shared.key_tiles[keys.stage()], row);
      shared.k_empty[keys.stage()].arrive_as_warp();
      keys.advance();
      softmax.exponentiate(scores, scale);
    };
    const auto start_sums = [&] {
      shared.v_full[values.stage()].wait(values.parity());
      const Operand<MN_MAJOR> v(shared_address(shared.v[values.stage()]), TILE * ROW_BYTES);
      multiply<TILE>(sums, weights, v, true);
    };
    const auto finish_sums = [&] {
      wgmma_wait<0>();
      pin(sums);
      shared.v_empty[values.stage()].arrive_as_warp();
      values.advance();
    };
    const auto await_keys = [&] {
      shared.k_full[keys.stage()].wait(keys.parity());
      return uniform(shared.key_tiles[keys.stage()].masked);
    };

    // The first tile is where a sequence ends, and often partial. Its fences are here, to keep the loading warp going.
    const int first_masked = await_keys();
    if (first_masked) publish_shared();
    start_scores();
    wgmma_wait<0>();
    shared.q_empty.arrive_as_warp();
    finish_scores(first_masked);
    to_operand(weights, scores);
    if (first_masked) shared.v_full[values.stage()].wait(values.parity()), publish_shared();

    // A tile's scores are issued together with the product of the tile before and its values.
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int masked = await_keys();
      start_scores();
      start_sums();
      wgmma_wait<1>();
      finish_scores(masked);
      finish_sums();
      to_operand(weights, scores);
      softmax.correct(sums);
    }
    start_sums();

    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = lane_sum<4>(softmax.totals[i]);
      const int own = lane / 4 + 8 * i;
      const bool blind = total == 0.f || !(out.real >> own & 1);
      factors[i] = blind ? 0.f : fast_reciprocal(total);
      if (lane % 4 == 0 && own < out.count) log_sums[own] = blind ? INFINITY : softmax.references[i] + __log2f(total);
    }
    finish_sums();
    out.write(sums, factors[0], factors[1], shared_address(shared.patches[warp]));
  }
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) attention(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const int i = threadIdx.x; i < STAGES) {
    shared.k_full[i].init(1), shared.k_empty[i].init(MULTIPLYING_WARPS);
    shared.v_full[i].init(1), shared.v_empty[i].init(MULTIPLYING_WARPS);
    if (i == 0) shared.q_full.init(1), shared.q_empty.init(MULTIPLYING_WARPS);
  }
  __syncthreads();

  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<56>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) produce(shared, p);
    if (warp == 1) clear_padding(p);
  } else {
    grow_registers<224>();
    consume(shared, p);
  }
}
