// Attention's backward pass on Hopper. A block stays resident and takes 128 keys of one head at a time, 64 to each of
// two warpgroups, while one warp streams past them the queries of every head that shares them. Scores are computed
// transposed, so the gradients of keys and values stay in registers. Two more warps add each step's share of the
// queries' gradient to sums in global memory. Defines: T, DIM, VALUE_DIM, CAUSAL, ORDERED, SHARED_BYTES.
//
// If ORDERED, the tiles of keys take turns at each sum, from the first tile on, so the result repeats to the bit. A
// tile then waits only for one with an earlier ticket. All go through their queries from the last to the first: under
// a causal mask they start at the same block, so that each stays just behind the one before.
#include "attention_masks.cuh"

static_assert(!SPLIT);
constexpr int STAGES = DIM == 128 ? 3 : 2;  // as many as fit
constexpr bool READ_AHEAD = DIM == 128;  // whether registers suffice to read the statistics before they are needed
constexpr bool OVERLAP = DIM >= 128;     // and to start a step under the last one's final product
// Whether they hold only one of a step's fp32 products at a time. The weights then wait in type T, and the scores'
// gradient is read from shared memory, where there is room for only one step's.
constexpr bool TIGHT = DIM == 192;

struct Problem {
  TiledInput q, k, v, grad;
  Plan plan;
  const BlockStatistics* statistics;
  SlabSums* sums;
  int* turns;  // if ORDERED, one for each of the sums; a warpgroup's patches go by that of their first
  T* grad_q;
  T* grad_k;
  T* grad_v;
  int query_rows, rows, heads, group;  // `rows` and `heads` are the keys'; `group` query heads share each
  int window;                          // if CAUSAL, how many keys a query sees at most
  float scale;
};

// Where a block of the queries' gradient is summed.
struct alignas(8) Target {
  int sums;
  u32 slabs : 4;  // the block's, up to the sequence's last real one; none once the work is done
  u32 turn : 28;  // how many tiles of keys come before this one
};

struct alignas(16) Step {
  Target target;
  int lead;     // of the block's first query, over the tile's first key
  int careful;  // whether some scores are hidden, or may be large
};

struct Shared {
  Panels<TILE> k;
  Panels<TILE, VALUE_DIM> v;
  Panels<BLOCK> q[STAGES];
  Panels<BLOCK, VALUE_DIM> grad[STAGES];
  u8 grad_scores[TIGHT ? 1 : 2][BLOCK / 64][TILE * ROW_BYTES];
  u8 patches[MULTIPLYING_WARPS][PATCH_BYTES];
  BlockStatistics statistics[STAGES];
  Work work;
  Target targets[2];  // of each warpgroup's patches
  Step steps[STAGES];
  Barrier keys_full, keys_empty, full[STAGES], empty[STAGES], patches_full[2], patches_empty[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

inline void produce(Shared& shared, const Problem& p) {
  Ring<1> works;
  Ring<STAGES> ring;
  // With more heads together, a head's tiles start further apart and wait less for their turns. A window parts them.
  const bool windowed = CAUSAL && p.window < p.query_rows;
  Queue<true, ORDERED> queue(p.plan, p.heads, ORDERED && !windowed ? 16 : 4);

  const auto post = [&](const Work& work) {
    shared.keys_empty.wait(!works.parity());
    if (lane_index() == 0) shared.work = work;
    if (work.steps > 0) {
      load_rows<TILE>(shared.k, p.k, shared.keys_full, work.batch, work.row, work.head, work.real);
      load_rows<TILE, VALUE_DIM>(shared.v, p.v, shared.keys_full, work.batch, work.row, work.head, work.real);
      publish_rows(work.real);
    }
    shared.keys_full.arrive_as_warp();
    works.advance();
  };

  for (Assignment assignment; queue.next(assignment);) {
    const auto [sequence, tile, key_head] = assignment;
    const auto [batch, queries, keys] = sequence;
    const Bits real = p.plan.keys[keys.tile + tile].real;
    const Range blocks = queries_seeing<BLOCK, TILE>(queries, tile * TILE, p.window);
    // A tile that is all holes still takes its turns.
    const int steps = uniform(!ORDERED && real.none() ? 0 : blocks.count() * p.group);
    const Work work = {real, batch, key_head, keys.origin + tile * TILE, keys.length - tile * TILE, steps};
    if (steps == 0) {
      queue.ask();
      post(work);
    }

    const bool careful = !real.all() || p.plan.tallies->large_scores;
    // One head after another is kinder to L2. But where tiles differ in length, the short ones would wait for the long.
    const bool by_head = !ORDERED || !CAUSAL || p.window <= queries.end / 4;
    int block = ORDERED ? blocks.end - 1 : blocks.first, head = key_head * p.group;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int stage = ring.stage(), row = queries.origin + block * BLOCK;
      const Bits real_queries = block_bits(p.plan.queries[queries.tile + block / (TILE / BLOCK)].real, block);
      const i64 index = block_index(p.plan, head, queries.tile, block);
      Barrier& full = shared.full[stage];
      if (step + 1 == steps) queue.ask();
      shared.empty[stage].wait(!ring.parity());
      load_rows<BLOCK>(shared.q[stage], p.q, full, batch, row, head, real_queries);
      load_rows<BLOCK, VALUE_DIM>(shared.grad[stage], p.grad, full, batch, row, head, real_queries);
      if (elect()) {
        const int slab = block * (BLOCK / SLAB), lead = block * BLOCK - tile * TILE;
        const u32 slabs = min(ceil_div(queries.end, SLAB) - slab, BLOCK / SLAB);
        const u32 turn = ORDERED ? tile - keys_seen<BLOCK, TILE>(keys, block * BLOCK, p.window).first : 0;
        const Target target = {slab_index(p.plan, head, queries.slab + slab), slabs, turn};
        shared.steps[stage] = {target, lead, on_an_edge<BLOCK, TILE>(lead, p.window) || careful};
        full.expect(sizeof(BlockStatistics));
        load_bytes(shared_address(&shared.statistics[stage]), p.statistics + index, sizeof(BlockStatistics), full);
      }
      publish_rows(real_queries);
      full.arrive_as_warp();
      if (step == 0) post(work);
      if (!ORDERED) {
        if (++block == blocks.end) block = blocks.first, ++head;
      } else if (by_head) {
        if (--block < blocks.first) block = blocks.end - 1, ++head;
      } else if (++head == (key_head + 1) * p.group) {
        head -= p.group, --block;
      }
    }
  }
  post({{}, 0, 0, 0, 0, -1});
}

inline void clear_padding(const Problem& p) {
  sweep<false>(p.plan, [&](i64 batch, int row) {
    clear_row(p.grad_q, batch * p.query_rows + row, p.heads * p.group * DIM);
  });
  sweep<true>(p.plan, [&](i64 batch, int row) {
    clear_row(p.grad_k, batch * p.rows + row, p.heads * DIM);
    clear_row(p.grad_v, batch * p.rows + row, p.heads * VALUE_DIM);
  });
}

// A spare warp adds a warpgroup's patches to the queries' gradient, so that the warpgroup pays for no fence.
inline void add_patches(Shared& shared, const Problem& p, int half) {
  for (Ring<1> ring;; ring.advance()) {
    shared.patches_full[half].wait(ring.parity());
    const Target target = shared.targets[half];
    if (target.slabs == 0) return;
    const int index = target.sums + sums_offset(p.plan, 4 * half);
    const int bytes = min(int(target.slabs) - slab_of(4 * half), 4) * PATCH_BYTES;
    float* sums = &p.sums[index].parts[0][0].x;
    const u32 patches = shared_address(shared.patches[4 * half]);
    publish_shared();
    const bool writes = bytes > 0 && elect();
    if (writes) {
      // The first in order overwrites, so nothing has to clear the sums.
      if (ORDERED && target.turn > 0) await_turn(p.turns + index, target.turn);
      if (ORDERED && target.turn == 0) store_bytes(sums, patches, bytes);
      else add_bytes(sums, patches, bytes);
    }
    wait_for_adds();
    shared.patches_empty[half].arrive_as_warp();
    if (ORDERED && writes) end_turn(p.turns + index, target.turn);
    __syncwarp();
  }
}

inline void consume(Shared& shared, const Problem& p) {
  constexpr u32 KEY_PANEL = TILE * ROW_BYTES, QUERY_PANEL = BLOCK * ROW_BYTES;
  const int warp = uniform(threadIdx.x / 32) - 4, half = warp / 4, lane = lane_index();
  const float scale = p.scale * LOG2_E;
  const Operand<K_MAJOR> k(shared_address(shared.k) + half * 64 * ROW_BYTES, KEY_PANEL);
  const Operand<K_MAJOR> v(shared_address(shared.v) + half * 64 * ROW_BYTES, KEY_PANEL);
  // The columns of the keys for this warpgroup's part. Any past its own panel come from its half of the third.
  const u32 to_the_rest = PART > 64 ? (2 - half) * KEY_PANEL + half * ROW_BYTES / 2 : KEY_PANEL;
  const Operand<MN_MAJOR> k_part(shared_address(shared.k[half % (DIM / PART)]), to_the_rest);
  u8* patch = shared.patches[warp];
  Ring<STAGES> ring;

  // The patches go round once a step.
  const auto await_patch = [&] { shared.patches_empty[half].wait(ring.count % 2 == 0); };
  const auto await_last_step = [&] {  // of both warpgroups
    shared.patches_full[0].wait(ring.count % 2 == 0);
    shared.patches_full[1].wait(ring.count % 2 == 0);
  };
  const auto hand_over_patch = [&](Target target) {
    if (threadIdx.x % WARPGROUP == 0) shared.targets[half] = target;
    shared.patches_full[half].arrive_as_warp();
  };

  for (Ring<1> works;; works.advance()) {
    shared.keys_full.wait(works.parity());
    const int steps = uniform(shared.work.steps);
    if (steps < 0) break;
    float grad_k[DIM / 2] = {}, grad_v[VALUE_DIM / 2] = {};

#pragma unroll 1
    for (int count = 0; count < steps; ++count, ring.advance()) {
      const int stage = ring.stage();
      const u32 q = shared_address(shared.q[stage]), grad = shared_address(shared.grad[stage]);
      auto& exchange = shared.grad_scores[TIGHT ? 0 : ring.count % 2];
      float weights[BLOCK / 2], grads[BLOCK / 2], grad_q[PART / 2];
      u32 weights_operand[BLOCK / 4], grads_operand[BLOCK / 4];

      shared.full[stage].wait(ring.parity());
      // Read first, since reads of shared memory queue behind products.
      const Step step = shared.steps[stage];
      PerQuery log_sums, dots;
      if (READ_AHEAD) log_sums.read(shared.statistics[stage].log_sums);
      multiply<DIM>(weights, k, Operand<K_MAJOR>(q, QUERY_PANEL), false);
      if (!TIGHT) multiply<VALUE_DIM>(grads, v, Operand<K_MAJOR>(grad, QUERY_PANEL), false);

      wgmma_wait<TIGHT ? 0 : 1>();
      pin(weights);
      if (OVERLAP && count > 0) shared.empty[ring.previous_stage()].arrive_as_warp();
      if (step.careful) {
        const u32 real = reinterpret_cast<const u16*>(&shared.work.real)[warp] >> lane / 4;
        hide_queries(weights, warp * 16 + lane / 4, real, shared.steps[stage].lead, p.window);
        scale_and_round(weights, scale);
      }
      const float factor = step.careful ? 1.f : scale;
      if (!READ_AHEAD) log_sums.read(shared.statistics[stage].log_sums);
      // Always true. Without a branch, ptxas moves the powers behind the next wait, where no product runs under them.
      if (!READ_AHEAD || p.heads > 0) {
#pragma unroll
        for (int i = 0; i < BLOCK / 2; ++i) weights[i] = fast_exp2(weights[i] * factor - log_sums[i]);
      }
      if (TIGHT) {
        to_operand(weights_operand, weights);
        multiply<BLOCK>(grad_v, weights_operand, Operand<MN_MAJOR>(grad, QUERY_PANEL), true);
        multiply<VALUE_DIM>(grads, v, Operand<K_MAJOR>(grad, QUERY_PANEL), false);
      }
      if (READ_AHEAD) dots.read(shared.statistics[stage].dots);
      wgmma_wait<0>();
      pin(grads);
      if (!READ_AHEAD) dots.read(shared.statistics[stage].dots);
      if (TIGHT) from_operand(weights, weights_operand);
#pragma unroll
      for (int i = 0; i < BLOCK / 2; ++i) grads[i] = weights[i] * (grads[i] - dots[i]);
      to_operand(grads_operand, grads);
      if (!TIGHT) to_operand(weights_operand, weights);

      // The queries' gradient sums over all 128 keys, so the warpgroups exchange the scores' gradient.
      if (TIGHT) await_last_step();
#pragma unroll
      for (int i = 0; i < BLOCK / 4; i += 4)
        store_matrices(shared_address(exchange[i / 16]) + swizzled(warp * 16 + lane % 16, i % 16 / 2 + lane / 16),
                       grads_operand[i], grads_operand[i + 1], grads_operand[i + 2], grads_operand[i + 3]);
      if (!TIGHT) multiply<BLOCK>(grad_v, weights_operand, Operand<MN_MAJOR>(grad, QUERY_PANEL), true);
      publish_shared();
      if (!OVERLAP) await_patch();
      sync_named<2 * WARPGROUP>(1);
      const Operand<MN_MAJOR> all_grads(shared_address(exchange[half % (BLOCK / 64)]), KEY_PANEL);
      const Operand<K_MAJOR> own_grads(shared_address(exchange) + half * 64 * ROW_BYTES, KEY_PANEL);
      multiply<TILE>(grad_q, all_grads, k_part, false);
      if (TIGHT) multiply<BLOCK>(grad_k, own_grads, Operand<MN_MAJOR>(q, QUERY_PANEL), true);
      else multiply<BLOCK>(grad_k, grads_operand, Operand<MN_MAJOR>(q, QUERY_PANEL), true);

      if (OVERLAP) await_patch();
      wgmma_wait<1>();
      pin(grad_q);
#pragma unroll
      for (int i = 0; i < PART / 2; i += 4)
        reinterpret_cast<float4*>(patch)[8 * i + lane] = {grad_q[i], grad_q[i + 1], grad_q[i + 2], grad_q[i + 3]};
      hand_over_patch(step.target);
      if (OVERLAP) continue;
      wgmma_wait<0>();
      shared.empty[stage].arrive_as_warp();
    }
    wgmma_wait<0>();
    pin(grad_k), pin(grad_v);
    if (OVERLAP && steps > 0) shared.empty[ring.previous_stage()].arrive_as_warp();

    const Work work = shared.work;
    shared.keys_empty.arrive_as_warp();
    const i64 first_row = i64(work.batch) * p.rows + work.row;
    const Rows<VALUE_DIM> out_v(p.grad_v, p.heads, first_row, work.head, work.count, work.real, warp * 16);
    const Rows<DIM> out_k(p.grad_k, p.heads, first_row, work.head, work.count, work.real, warp * 16);
    await_patch();
    out_v.write(grad_v, 1.f, 1.f, shared_address(patch));
    if constexpr (TIGHT) out_k.write(grad_k, p.scale, p.scale);
    else out_k.write(grad_k, p.scale, p.scale, shared_address(patch));
  }
  await_patch();
  hand_over_patch({});
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) attention_backward(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const int i = threadIdx.x; i < STAGES) {
    shared.full[i].init(1), shared.empty[i].init(MULTIPLYING_WARPS);
    if (i < 2) shared.patches_full[i].init(4), shared.patches_empty[i].init(1);
    if (i == 0) shared.keys_full.init(1), shared.keys_empty.init(MULTIPLYING_WARPS);
  }
  __syncthreads();

  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<24>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) produce(shared, p);
    else if (warp == 1) clear_padding(p);
    else add_patches(shared, p, warp - 2);
  } else {
    grow_registers<240>();
    consume(shared, p);
  }
}
