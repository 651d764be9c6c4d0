// The queries' gradient, in a SPLIT backward pass. A block stays resident and takes 128 queries of one head at a time,
// 64 to each of two warpgroups, while one warp streams keys and values past them. The gradient stays in registers, so
// it repeats to the bit. Defines: T, DIM, VALUE_DIM, CAUSAL, SHARED_BYTES.
#include "attention_masks.cuh"

static_assert(BLOCK == 64 && VALUE_DIM == DIM);
constexpr int KEYS = 64;  // in a step
constexpr int SLOTS = 3;  // as many as fit

struct Problem {
  TiledInput q, k, v, grad;
  Plan plan;
  const BlockStatistics* statistics;
  T* grad_q;
  int rows, heads, group;
  int window;  // if CAUSAL, how many keys a query sees at most
  float scale;
};

// A step's values, and then its keys, go through one ring of slots, in the order in which they are done with.
struct Shared {
  Panels<TILE> q, grad;
  Panels<KEYS> slots[SLOTS];
  BlockStatistics statistics[TILE / BLOCK];
  Work work;
  KeyBlock key_blocks[SLOTS];  // `masked` also where scores may be large
  Barrier queries_full, queries_empty, full[SLOTS], empty[SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

inline void produce(Shared& shared, const Problem& p) {
  Ring<1> works;
  Ring<SLOTS> ring;
  Queue<false> queue(p.plan, p.heads);

  const auto post = [&](const Work& work, int tile) {
    Barrier& full = shared.queries_full;
    shared.queries_empty.wait(!works.parity());
    if (lane_index() == 0) shared.work = work;
    if (work.steps > 0) {
      load_rows<TILE>(shared.grad, p.grad, full, work.batch, work.row, work.head, work.real);
      load_rows<TILE>(shared.q, p.q, full, work.batch, work.row, work.head, work.real);
      if (elect()) {
        const BlockStatistics* statistics = p.statistics + block_index(p.plan, work.head, tile, 0);
        full.expect(sizeof(shared.statistics));
        load_bytes(shared_address(shared.statistics), statistics, sizeof(shared.statistics), full);
      }
      publish_rows(work.real);
    }
    full.arrive_as_warp();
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
      post(work, 0);
    }

    const int large_scores = p.plan.tallies->large_scores;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int index = blocks.end - 1 - step, row = keys.origin + index * KEYS;
      KeyBlock block = key_block<KEYS>(p.plan, keys, index, tile * TILE, p.window);
      block.masked |= large_scores;
      if (step + 1 == steps) queue.ask();
#pragma unroll
      for (int is_keys = 0; is_keys < 2; ++is_keys, ring.advance()) {
        const int slot = ring.stage();
        Barrier& full = shared.full[slot];
        shared.empty[slot].wait(!ring.parity());
        if (is_keys && lane_index() == 0) shared.key_blocks[slot] = block;
        load_rows<KEYS>(shared.slots[slot], is_keys ? p.k : p.v, full, batch, row, head / p.group, block.real);
        publish_rows(block.real);
        full.arrive_as_warp();
      }
      if (step == 0) post(work, queries.tile + tile);
    }
  }
  post({{}, 0, 0, 0, 0, -1}, 0);
}

inline void consume(Shared& shared, const Problem& p) {
  constexpr u32 QUERY_PANEL = TILE * ROW_BYTES, KEY_PANEL = KEYS * ROW_BYTES;
  const int warp = uniform(threadIdx.x / 32) - 4, half = warp / 4, row = warp * 16 + lane_index() / 4;
  const float scale = p.scale * LOG2_E;
  const Operand<K_MAJOR> q(shared_address(shared.q) + half * 64 * ROW_BYTES, QUERY_PANEL);
  const Operand<K_MAJOR> grad(shared_address(shared.grad) + half * 64 * ROW_BYTES, QUERY_PANEL);
  Ring<SLOTS> ring;

  // The warpgroups take turns at starting a step, so that one's powers run under the other's products.
  const auto await_start = [&] { sync_named<2 * WARPGROUP>(1 + half); };
  const auto let_other_start = [&] { arrive_named<2 * WARPGROUP>(2 - half); };
  if (half == 1) let_other_start();

  for (Ring<1> works;; works.advance()) {
    shared.queries_full.wait(works.parity());
    const int steps = uniform(shared.work.steps);
    if (steps < 0) break;
    const BlockStatistics& statistics = shared.statistics[half];
    const float log_sums[2] = {statistics.log_sums[row % BLOCK], statistics.log_sums[row % BLOCK + 8]};
    const float dots[2] = {statistics.dots[row % BLOCK], statistics.dots[row % BLOCK + 8]};
    float grad_q[DIM / 2] = {};

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      float weights[KEYS / 2], grads[KEYS / 2];
      u32 grads_operand[KEYS / 4];

      shared.full[ring.stage()].wait(ring.parity());
      await_start();
      multiply<DIM>(grads, grad, Operand<K_MAJOR>(shared_address(shared.slots[ring.stage()]), KEY_PANEL), false);
      wgmma_wait<1>();
      if (step > 0) shared.empty[ring.previous_stage()].arrive_as_warp();
      ring.advance();

      const u32 k = shared_address(shared.slots[ring.stage()]);
      shared.full[ring.stage()].wait(ring.parity());
      const int masked = uniform(shared.key_blocks[ring.stage()].masked);
      multiply<DIM>(weights, q, Operand<K_MAJOR>(k, KEY_PANEL), false);
      let_other_start();
      wgmma_wait<1>();
      shared.empty[ring.previous_stage()].arrive_as_warp();
      wgmma_wait<0>();
      pin(grads), pin(weights);

      if (masked) {
        hide_keys(weights, shared.key_blocks[ring.stage()], row, p.window);
        scale_and_round(weights, scale);
      }
      const float factor = masked ? 1.f : scale;
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i)
        grads[i] = fast_exp2(weights[i] * factor - log_sums[i / 2 % 2]) * (grads[i] - dots[i / 2 % 2]);
      to_operand(grads_operand, grads);
      multiply<KEYS>(grad_q, grads_operand, Operand<MN_MAJOR>(k, KEY_PANEL), true);
    }
    const Work work = shared.work;
    shared.queries_empty.arrive_as_warp();
    wgmma_wait<0>();
    pin(grad_q);
    if (steps > 0) shared.empty[ring.previous_stage()].arrive_as_warp();
    const i64 first_row = i64(work.batch) * p.rows + work.row;
    const Rows<> out(p.grad_q, p.heads, first_row, work.head, work.count, work.real, warp * 16);
    out.write(grad_q, p.scale, p.scale);
  }
  if (half == 0) await_start();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
attention_backward_queries(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const int i = threadIdx.x; i < SLOTS) {
    shared.full[i].init(1), shared.empty[i].init(MULTIPLYING_WARPS);
    if (i == 0) shared.queries_full.init(1), shared.queries_empty.init(MULTIPLYING_WARPS);
  }
  __syncthreads();

  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<24>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) produce(shared, p);
    if (warp == 1)
      sweep<false>(p.plan, [&](i64 batch, int row) { clear_row(p.grad_q, batch * p.rows + row, p.heads * DIM); });
  } else {
    grow_registers<240>();
    consume(shared, p);
  }
}
