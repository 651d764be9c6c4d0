// Attention's backward pass on Hopper. A block stays resident and takes 128 keys of one head at a time, 64 to each of
// two warpgroups, while one warp streams past them the queries of every head that shares them. Scores are computed
// transposed, so the gradients of keys and values stay in registers. Two more warps add each step's share of the
// queries' gradient to sums in global memory. Defines: T, DIM, CAUSAL, SHARED_BYTES.
#include "attention_tiles.cuh"

constexpr int STAGES = DIM == 128 ? 3 : 2;  // as many as fit
// Whether registers suffice to read the softmax's sums ahead, and to start a step under the last one's final product.
constexpr bool OVERLAP = DIM == 128;

struct Problem {
  Source q, k, v, grad;
  Plan plan;
  const BlockStatistics* statistics;
  SlabSums* sums;
  T* grad_q;
  T* grad_k;
  T* grad_v;
  int query_rows, rows, heads, group;  // `rows` and `heads` are the keys'; `group` query heads share each
  float scale;
};

// Where a block of the queries' gradient is summed.
struct alignas(8) Target {
  int sums;
  int slabs;  // from the block's first to the sequence's last real one; none once the work is done
};

struct alignas(16) Step {
  Target target;
  int lag;      // query c of the block sees key r of the tile if c >= r + lag
  int careful;  // whether some scores are hidden, or may be large
};

struct Shared {
  Panels<TILE> k, v;
  Panels<BLOCK> q[STAGES], grad[STAGES];
  u8 grad_scores[2][BLOCK / 64][TILE * ROW_BYTES];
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
  Queue<true> queue(p.plan, p.heads);

  const auto post = [&](const Work& work) {
    shared.keys_empty.wait(!works.parity());
    if (lane_index() == 0) shared.work = work;
    if (work.steps > 0) {
      load_rows<TILE>(shared.k, p.k, shared.keys_full, work.batch, work.row, work.head, work.real);
      load_rows<TILE>(shared.v, p.v, shared.keys_full, work.batch, work.row, work.head, work.real);
      publish_rows(work.real);
    }
    shared.keys_full.arrive_as_warp();
    works.advance();
  };

  for (Assignment assignment; queue.next(assignment);) {
    const auto [sequence, tile, key_head] = assignment;
    const auto [batch, queries, keys] = sequence;
    const Bits real = p.plan.keys[keys.tile + tile].real;
    const int first = max(queries.first, CAUSAL ? tile * TILE : 0) / BLOCK, end = ceil_div(queries.end, BLOCK);
    const int steps = uniform(real.none() ? 0 : max(end - first, 0) * p.group);
    const Work work = {real, batch, key_head, keys.origin + tile * TILE, keys.length - tile * TILE, steps};
    if (steps == 0) {
      queue.ask();
      post(work);
    }

    const bool careful = !real.all() || p.plan.tallies->large_scores;
    int block = first, head = key_head * p.group;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int stage = ring.stage(), row = queries.origin + block * BLOCK;
      const int lag = CAUSAL ? tile * TILE - block * BLOCK : -TILE;
      const Bits real_queries = block_bits(p.plan.queries[queries.tile + block / (TILE / BLOCK)].real, block);
      const i64 index = block_index(p.plan, head, queries.tile, block);
      Barrier& full = shared.full[stage];
      if (step + 1 == steps) queue.ask();
      shared.empty[stage].wait(!ring.parity());
      load_rows<BLOCK>(shared.q[stage], p.q, full, batch, row, head, real_queries);
      load_rows<BLOCK>(shared.grad[stage], p.grad, full, batch, row, head, real_queries);
      if (elect()) {
        const int slab = block * (BLOCK / SLAB);
        const Target target = {slab_index(p.plan, head, queries.slab + slab), ceil_div(queries.end, SLAB) - slab};
        shared.steps[stage] = {target, lag, lag > -TILE || careful};
        full.expect(sizeof(BlockStatistics));
        load_bytes(shared_address(&shared.statistics[stage]), p.statistics + index, sizeof(BlockStatistics), full);
      }
      publish_rows(real_queries);
      full.arrive_as_warp();
      if (step == 0) post(work);
      if (++block == end) block = first, ++head;
    }
  }
  post({{}, 0, 0, 0, 0, -1});
}

inline void clear_padding(const Problem& p) {
  sweep<false>(p.plan, [&](i64 batch, int row) { clear_row(p.grad_q, batch * p.query_rows + row, p.heads * p.group); });
  sweep<true>(p.plan, [&](i64 batch, int row) {
    clear_row(p.grad_k, batch * p.rows + row, p.heads);
    clear_row(p.grad_v, batch * p.rows + row, p.heads);
  });
}

// `row` is the lane's upper key within the tile, and `real` has its bit first and the lower key's 8 bits on.
inline void hide_queries(float (&scores)[BLOCK / 2], int row, u32 real, int lag) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = real >> 8 * half & 1 ? row + 8 * half + lag - lane_index() % 4 * 2 : BLOCK;
#pragma unroll
    for (int i = 0; i < BLOCK / 4; ++i)
      if (i / 2 * 8 + i % 2 < first) scores[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
  }
}

// One statistic, for the queries of a lane's sums.
struct PerQuery {
  float2 pairs[BLOCK / 8];

  void read(const float (&values)[BLOCK]) {
#pragma unroll
    for (int j = 0; j < BLOCK / 8; ++j) pairs[j] = reinterpret_cast<const float2*>(values)[4 * j + lane_index() % 4];
  }

  float operator[](int sum) const { return sum % 2 ? pairs[sum / 4].y : pairs[sum / 4].x; }
};

// A spare warp adds a warpgroup's patches to the queries' gradient, so that the warpgroup pays for no fence.
inline void add_patches(Shared& shared, const Problem& p, int half) {
  for (Ring<1> ring;; ring.advance()) {
    shared.patches_full[half].wait(ring.parity());
    const Target target = shared.targets[half];
    if (target.slabs == 0) return;
    SlabSums* sums = p.sums + target.sums + sums_offset(p.plan, 4 * half);
    const int bytes = min(target.slabs - slab_of(4 * half), 4) * PATCH_BYTES;
    publish_shared();
    if (bytes > 0 && elect()) add_bytes(&sums->parts[0][0].x, shared_address(shared.patches[4 * half]), bytes);
    wait_for_adds();
    shared.patches_empty[half].arrive_as_warp();
  }
}

inline void consume(Shared& shared, const Problem& p) {
  constexpr u32 KEY_PANEL = TILE * ROW_BYTES, QUERY_PANEL = BLOCK * ROW_BYTES;
  const int warp = uniform(threadIdx.x / 32) - 4, half = warp / 4, lane = lane_index();
  const float scale = p.scale * LOG2_E;
  const Operand<K_MAJOR> k(shared_address(shared.k) + half * 64 * ROW_BYTES, KEY_PANEL);
  const Operand<K_MAJOR> v(shared_address(shared.v) + half * 64 * ROW_BYTES, KEY_PANEL);
  u8* patch = shared.patches[warp];
  Ring<STAGES> ring;

  // The patches go round once a step.
  const auto await_patch = [&] { shared.patches_empty[half].wait(ring.count % 2 == 0); };
  const auto hand_over_patch = [&](Target target) {
    if (threadIdx.x % WARPGROUP == 0) shared.targets[half] = target;
    shared.patches_full[half].arrive_as_warp();
  };

  for (Ring<1> works;; works.advance()) {
    shared.keys_full.wait(works.parity());
    const int steps = uniform(shared.work.steps);
    if (steps < 0) break;
    float grad_k[DIM / 2] = {}, grad_v[DIM / 2] = {};

#pragma unroll 1
    for (int count = 0; count < steps; ++count, ring.advance()) {
      const int stage = ring.stage();
      const u32 q = shared_address(shared.q[stage]), grad = shared_address(shared.grad[stage]);
      auto& exchange = shared.grad_scores[ring.count % 2];
      float weights[BLOCK / 2], grads[BLOCK / 2], grad_q[32];
      u32 weights_operand[BLOCK / 4], grads_operand[BLOCK / 4];

      shared.full[stage].wait(ring.parity());
      // Read first, since reads of shared memory queue behind products.
      const Step step = shared.steps[stage];
      PerQuery log_sums, dots;
      if (OVERLAP) log_sums.read(shared.statistics[stage].log_sums);
      multiply<DIM>(weights, k, Operand<K_MAJOR>(q, QUERY_PANEL), false);
      multiply<DIM>(grads, v, Operand<K_MAJOR>(grad, QUERY_PANEL), false);

      wgmma_wait<1>();
      pin(weights);
      if (OVERLAP && count > 0) shared.empty[ring.previous_stage()].arrive_as_warp();
      if (step.careful) {
        const u32 real = reinterpret_cast<const u16*>(&shared.work.real)[warp] >> lane / 4;
        hide_queries(weights, warp * 16 + lane / 4, real, shared.steps[stage].lag);
        scale_and_round(weights, scale);
      }
      const float factor = step.careful ? 1.f : scale;
      if (!OVERLAP) log_sums.read(shared.statistics[stage].log_sums);
      // Always true. Without a branch, ptxas moves the powers behind the next wait, where no product runs under them.
      if (!OVERLAP || p.heads > 0) {
#pragma unroll
        for (int i = 0; i < BLOCK / 2; ++i) weights[i] = fast_exp2(weights[i] * factor - log_sums[i]);
      }
      if (OVERLAP) dots.read(shared.statistics[stage].dots);
      wgmma_wait<0>();
      pin(grads);
      if (!OVERLAP) dots.read(shared.statistics[stage].dots);
#pragma unroll
      for (int i = 0; i < BLOCK / 2; ++i) grads[i] = weights[i] * (grads[i] - dots[i]);
      to_operand(grads_operand, grads);
      to_operand(weights_operand, weights);

      // The queries' gradient sums over all 128 keys, so the warpgroups exchange the scores' gradient.
#pragma unroll
      for (int i = 0; i < BLOCK / 4; i += 4)
        store_matrices(shared_address(exchange[i / 16]) + swizzled(warp * 16 + lane % 16, i % 16 / 2 + lane / 16),
                       grads_operand[i], grads_operand[i + 1], grads_operand[i + 2], grads_operand[i + 3]);
      multiply<BLOCK>(grad_v, weights_operand, Operand<MN_MAJOR>(grad, QUERY_PANEL), true);
      publish_shared();
      if (!OVERLAP) await_patch();
      sync_named<2 * WARPGROUP>(1);
      multiply<TILE>(grad_q, Operand<MN_MAJOR>(shared_address(exchange[half % (BLOCK / 64)]), KEY_PANEL),
                     Operand<MN_MAJOR>(shared_address(shared.k[half % (DIM / 64)]), KEY_PANEL), false);
      multiply<BLOCK>(grad_k, grads_operand, Operand<MN_MAJOR>(q, QUERY_PANEL), true);

      if (OVERLAP) await_patch();
      wgmma_wait<1>();
      pin(grad_q);
#pragma unroll
      for (int i = 0; i < 32; i += 4)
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
    const auto rows_of = [&](T* tensor) {
      return Rows(tensor, p.heads, i64(work.batch) * p.rows + work.row, work.head, work.count, work.real, warp * 16);
    };
    await_patch();
    rows_of(p.grad_v).write(grad_v, 1.f, 1.f, shared_address(patch));
    rows_of(p.grad_k).write(grad_k, p.scale, p.scale, shared_address(patch));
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
