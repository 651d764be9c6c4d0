// Attention's forward pass on Hopper. A block stays resident and takes 128 queries of one head at a time. One warp
// loads, and two warpgroups take 64 queries each. They drift apart by themselves, so that one's softmax runs under
// the other's products. Defines: T, DIM, VALUE_DIM, CAUSAL, SHARED_BYTES.
#include "attention_masks.cuh"

constexpr bool WIDE = DIM > 128;  // which leaves no room for patches
constexpr int STAGES = DIM == 64 ? 4 : 2;
// Registers bound both the keys in a step, and the columns of the queries that are held there.
constexpr int KEYS = VALUE_DIM == 256 ? 64 : 128;
constexpr int HELD = DIM == 256 ? 0 : DIM;

struct Problem {
  TiledInput q, k, v;
  Plan plan;
  const float* sinks;  // [heads], or null
  T* out;
  float* log_sums;  // [batch, heads, rows], to base 2; infinite for a query that sees no key and no sink
  int rows, heads, group;
  int window;  // if CAUSAL, how many keys a query sees at most
  float scale;
};

struct Shared {
  Panels<TILE> q;
  Panels<KEYS> k[STAGES];
  Panels<KEYS, VALUE_DIM> v[STAGES];
  u8 patches[MULTIPLYING_WARPS][WIDE ? 1 : PATCH_BYTES];
  Work work;
  KeyBlock key_blocks[STAGES];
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
    if (HELD < DIM) publish_rows(work.real);
    shared.q_full.arrive_as_warp();
    works.advance();
  };

  for (Assignment assignment; queue.next(assignment);) {
    const auto [sequence, tile, head] = assignment;
    const auto [batch, queries, keys] = sequence;
    const Bits real = p.plan.queries[queries.tile + tile].real;
    const Range blocks = keys_seen<TILE, KEYS>(keys, tile * TILE, p.window);
    const int steps = uniform(real.none() ? 0 : blocks.count());
    const Work work = {real, batch, head, queries.origin + tile * TILE, queries.length - tile * TILE, steps};
    if (steps == 0) {
      queue.ask();
      post(work);
    }

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int stage = ring.stage(), index = blocks.end - 1 - step, row = keys.origin + index * KEYS;
      const KeyBlock block = key_block<KEYS>(p.plan, keys, index, tile * TILE, p.window);
      if (step + 1 == steps) queue.ask();
      shared.k_empty[stage].wait(!ring.parity());
      if (lane_index() == 0) shared.key_blocks[stage] = block;
      load_rows<KEYS>(shared.k[stage], p.k, shared.k_full[stage], batch, row, head / p.group, block.real);
      if (step > 0) publish_rows(block.real);
      shared.k_full[stage].arrive_as_warp();
      if (step == 0) post(work);
      shared.v_empty[stage].wait(!ring.parity());
      load_rows<KEYS, VALUE_DIM>(shared.v[stage], p.v, shared.v_full[stage], batch, row, head / p.group, block.real);
      if (step > 0) publish_rows(block.real);
      shared.v_full[stage].arrive_as_warp();
    }
  }
  post({{}, 0, 0, 0, 0, -1});
  wait_for_copies();
}

inline void clear_padding(const Problem& p) {
  sweep<false>(p.plan, [&](i64 batch, int row) {
    clear_row(p.out, batch * p.rows + row, p.heads * VALUE_DIM);
    for (int head = lane_index(); head < p.heads; head += 32)
      p.log_sums[(batch * p.heads + head) * p.rows + row] = INFINITY;
  });
}

// The running softmax of a lane's two rows.
struct Softmax {
  // A row's reference moves only when a score passes it by this many powers of 2, so sums seldom need correcting.
  static constexpr float SLACK = 6.f;
  float references[2] = {-INFINITY, -INFINITY}, totals[2] = {}, corrections[2];

  void exponentiate(float (&scores)[KEYS / 2], float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < KEYS / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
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
    for (int i = 0; i < KEYS / 2; ++i) {
      const float reference = references[i / 2 % 2];
      totals[i / 2 % 2] += scores[i] = fast_exp2(scores[i] * scale - (reference == -INFINITY ? 0.f : reference));
    }
  }

  void correct(float (&sums)[VALUE_DIM / 2]) const {
    if (!__any_sync(ALL_LANES, corrections[0] != 1.f || corrections[1] != 1.f)) return;
#pragma unroll
    for (int i = 0; i < VALUE_DIM / 2; ++i) sums[i] *= corrections[i / 2 % 2];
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
    const i64 first_row = i64(work.batch) * p.rows + work.row;
    const Rows<VALUE_DIM> out(p.out, p.heads, first_row, work.head, work.count, work.real, warp * 16);
    float* log_sums = p.log_sums + (i64(work.batch) * p.heads + work.head) * p.rows + work.row + warp * 16;
    const auto read_sink = [&] { return p.sinks ? __fmul_rn(p.sinks[work.head], LOG2_E) : -INFINITY; };
    if (steps == 0) {
      shared.q_empty.arrive_as_warp();
      out.clear();
      const float sink = read_sink();
      if (lane < min(out.count, 16)) log_sums[lane] = out.real >> lane & 1 && sink != -INFINITY ? sink : INFINITY;
      continue;
    }

    const HeldOperand<HELD> q(shared_address(shared.q) + warp / 4 * 64 * ROW_BYTES, TILE * ROW_BYTES);
    float scores[KEYS / 2], sums[VALUE_DIM / 2] = {};
    u32 weights[KEYS / 4];
    Softmax softmax;
    const auto start_scores = [&] {
      multiply<DIM>(scores, q, Operand<K_MAJOR>(shared_address(shared.k[keys.stage()]), KEYS * ROW_BYTES), false);
    };
    const auto finish_scores = [&](int masked) {
      pin(scores);
      if (masked) hide_keys(scores, shared.key_blocks[keys.stage()], row, p.window);
      shared.k_empty[keys.stage()].arrive_as_warp();
      keys.advance();
      softmax.exponentiate(scores, scale);
    };
    const auto start_sums = [&] {
      shared.v_full[values.stage()].wait(values.parity());
      const Operand<MN_MAJOR> v(shared_address(shared.v[values.stage()]), KEYS * ROW_BYTES);
      multiply<KEYS>(sums, weights, v, true);
    };
    const auto finish_sums = [&] {
      wgmma_wait<0>();
      pin(sums);
      shared.v_empty[values.stage()].arrive_as_warp();
      values.advance();
    };
    const auto await_keys = [&] {
      shared.k_full[keys.stage()].wait(keys.parity());
      return uniform(shared.key_blocks[keys.stage()].masked);
    };

    // The first block is where a sequence ends, and often partial. Its fences are here, to keep the loading warp going.
    const int first_masked = await_keys();
    if (first_masked) publish_shared();
    start_scores();
    wgmma_wait<0>();
    if (HELD == DIM) shared.q_empty.arrive_as_warp();
    finish_scores(first_masked);
    to_operand(weights, scores);
    if (first_masked) shared.v_full[values.stage()].wait(values.parity()), publish_shared();

    // A block's scores are issued together with the product of the block before and its values.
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
    if (HELD < DIM) shared.q_empty.arrive_as_warp();
    start_sums();

    // A sink is one more score, whose value is zero.
    const float sink = read_sink();
    float factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float peak = fmaxf(softmax.references[i], sink), base = peak == -INFINITY ? 0.f : peak;
      const float correction = fast_exp2(softmax.references[i] - base);
      const float total = lane_sum<4>(softmax.totals[i]) * correction + fast_exp2(sink - base);
      const int own = lane / 4 + 8 * i;
      const bool blind = total == 0.f || !(out.real >> own & 1);
      factors[i] = blind ? 0.f : correction * fast_reciprocal(total);
      if (lane % 4 == 0 && own < out.count) log_sums[own] = blind ? INFINITY : peak + __log2f(total);
    }
    finish_sums();
    if constexpr (WIDE) out.write(sums, factors[0], factors[1]);
    else out.write(sums, factors[0], factors[1], shared_address(shared.patches[warp]));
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
    shrink_registers<WIDE ? 24 : 56>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) produce(shared, p);
    if (warp == 1) clear_padding(p);
  } else {
    grow_registers<WIDE ? 240 : 224>();
    consume(shared, p);
  }
}
