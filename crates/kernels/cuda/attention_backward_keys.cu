// The gradients of keys and values, in a SPLIT backward pass: a warpgroup's registers hold only one of the two. A block
// stays resident and takes 64 keys of one head at a time, while one warp streams past them the queries of every head
// that shares them. One warpgroup computes the weights and the values' gradient. It passes the weights to the other,
// which computes the keys' gradient. Defines: T, DIM, VALUE_DIM, CAUSAL, SHARED_BYTES.
#include "attention_masks.cuh"

static_assert(BLOCK == 64 && VALUE_DIM == DIM);
constexpr int KEYS = 64;
constexpr int STAGES = 2;  // as many as fit
constexpr int HELD = 128;  // the columns of keys, or of values, that registers have room for
constexpr u32 PANEL = 64 * ROW_BYTES;

struct Problem {
  TiledInput q, k, v, grad;
  Plan plan;
  const BlockStatistics* statistics;
  T* grad_k;
  T* grad_v;
  int rows, heads, group;  // `rows` and `heads` are the keys'; `group` query heads share each
  int window;              // if CAUSAL, how many keys a query sees at most
  float scale;
};

struct alignas(8) Step {
  int lead;     // of the first query, over the first key
  int careful;  // whether some scores are hidden, or may be large
};

struct Shared {
  Panels<KEYS> k, v;
  // The queries are needed first and done with last. So at each lap they trade buffers with the result's gradient,
  // which gives both loads the same time.
  Panels<BLOCK> buffers[STAGES][2];
  uint4 weights[STAGES][BLOCK / 16][WARPGROUP];
  BlockStatistics statistics[STAGES];
  Work work;
  Step steps[STAGES];
  // `q_full` and `grad_empty` also cover a stage's step and statistics, and `grad_empty` its weights.
  Barrier keys_full, keys_empty, q_full[STAGES], q_empty[STAGES], grad_full[STAGES], grad_empty[STAGES];
  Barrier weights_full[STAGES];

  Panels<BLOCK>& q(Ring<STAGES> ring) { return buffers[ring.stage()][ring.parity()]; }
  Panels<BLOCK>& grad(Ring<STAGES> ring) { return buffers[ring.stage()][!ring.parity()]; }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

inline void produce(Shared& shared, const Problem& p) {
  constexpr int PARTS = TILE / KEYS;
  Ring<1> works;
  Ring<STAGES> ring;
  Queue<true> queue(p.plan, p.heads * PARTS);  // which deals each part of a tile as if it were a head

  const auto post = [&](const Work& work) {
    shared.keys_empty.wait(!works.parity());
    if (lane_index() == 0) shared.work = work;
    if (work.steps > 0) {
      load_rows<KEYS>(shared.k, p.k, shared.keys_full, work.batch, work.row, work.head, work.real);
      load_rows<KEYS>(shared.v, p.v, shared.keys_full, work.batch, work.row, work.head, work.real);
      publish_rows(work.real);
    }
    shared.keys_full.arrive_as_warp();
    works.advance();
  };

  for (Assignment assignment; queue.next(assignment);) {
    const auto [batch, queries, keys] = assignment.sequence;
    const int key_head = assignment.head / PARTS, part = assignment.head % PARTS;
    const int key = assignment.tile * TILE + part * KEYS;
    const Bits real = block_bits<KEYS>(p.plan.keys[keys.tile + assignment.tile].real, part);
    const Range blocks = queries_seeing<BLOCK, KEYS>(queries, key, p.window);
    const int steps = uniform(real.none() ? 0 : blocks.count() * p.group);
    const Work work = {real, batch, key_head, keys.origin + key, keys.length - key, steps};
    if (steps == 0) {
      queue.ask();
      post(work);
    }

    const bool careful = !real.all() || p.plan.tallies->large_scores;
    int block = blocks.first, head = key_head * p.group;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int stage = ring.stage(), row = queries.origin + block * BLOCK, lead = block * BLOCK - key;
      const Bits real_queries = block_bits(p.plan.queries[queries.tile + block / (TILE / BLOCK)].real, block);
      Barrier& q_full = shared.q_full[stage];
      if (step + 1 == steps) queue.ask();
      shared.grad_empty[stage].wait(!ring.parity());
      load_rows<BLOCK>(shared.q(ring), p.q, q_full, batch, row, head, real_queries);
      if (elect()) {
        const BlockStatistics* statistics = p.statistics + block_index(p.plan, head, queries.tile, block);
        shared.steps[stage] = {lead, on_an_edge<BLOCK, KEYS>(lead, p.window) || careful};
        q_full.expect(sizeof(BlockStatistics));
        load_bytes(shared_address(&shared.statistics[stage]), statistics, sizeof(BlockStatistics), q_full);
      }
      publish_rows(real_queries);
      q_full.arrive_as_warp();
      shared.q_empty[stage].wait(!ring.parity());
      load_rows<BLOCK>(shared.grad(ring), p.grad, shared.grad_full[stage], batch, row, head, real_queries);
      publish_rows(real_queries);
      shared.grad_full[stage].arrive_as_warp();
      if (step == 0) post(work);
      if (++block == blocks.end) block = blocks.first, ++head;
    }
  }
  post({{}, 0, 0, 0, 0, -1});
}

inline void clear_padding(const Problem& p) {
  sweep<true>(p.plan, [&](i64 batch, int row) {
    clear_row(p.grad_k, batch * p.rows + row, p.heads * DIM);
    clear_row(p.grad_v, batch * p.rows + row, p.heads * DIM);
  });
}

// From a step's scores to its weights, which the other warpgroup gets too.
inline void make_weights(u32 (&weights)[BLOCK / 4], float (&scores)[BLOCK / 2], Shared& shared, const Problem& p,
                         int stage) {
  const int thread = threadIdx.x % WARPGROUP, warp = thread / 32, lane = lane_index();
  const float scale = p.scale * LOG2_E;
  const Step step = shared.steps[stage];
  PerQuery log_sums;
  log_sums.read(shared.statistics[stage].log_sums);
  wgmma_wait<0>();
  pin(scores);
  if (step.careful) {
    const u32 real = reinterpret_cast<const u16*>(&shared.work.real)[warp] >> lane / 4;
    hide_queries(scores, warp * 16 + lane / 4, real, step.lead, p.window);
    scale_and_round(scores, scale);
  }
  const float factor = step.careful ? 1.f : scale;
#pragma unroll
  for (int i = 0; i < BLOCK / 2; ++i) scores[i] = fast_exp2(scores[i] * factor - log_sums[i]);
  to_operand(weights, scores);
#pragma unroll
  for (int i = 0; i < BLOCK / 4; i += 4)
    shared.weights[stage][i / 4][thread] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
  shared.weights_full[stage].arrive_as_warp();
}

// From the gradient of a step's weights to that of its scores.
inline void make_score_grads(u32 (&out)[BLOCK / 4], float (&grads)[BLOCK / 2], Shared& shared, Ring<STAGES> ring) {
  const int stage = ring.stage();
  PerQuery dots;
  shared.q_full[stage].wait(ring.parity());
  dots.read(shared.statistics[stage].dots);
  wgmma_wait<0>();
  pin(grads);
#pragma unroll
  for (int i = 0; i < BLOCK / 2; ++i) grads[i] -= dots[i];
  shared.weights_full[stage].wait(ring.parity());
#pragma unroll
  for (int i = 0; i < BLOCK / 16; ++i) {
    const uint4 words = shared.weights[stage][i][threadIdx.x % WARPGROUP];
    const Floats<8> weights = Vector<T, 8>{words.x, words.y, words.z, words.w}.widen();
#pragma unroll
    for (int j = 0; j < 8; ++j) grads[8 * i + j] *= weights[j];
  }
  to_operand(out, grads);
  shared.grad_empty[stage].arrive_as_warp();
}

// Each step takes two products: k q^T and then weights grad, or FOR_KEYS v grad^T and then score_grads q.
template <bool FOR_KEYS> void consume(Shared& shared, const Problem& p) {
  Barrier(&first_full)[STAGES] = FOR_KEYS ? shared.grad_full : shared.q_full;
  Barrier(&second_empty)[STAGES] = FOR_KEYS ? shared.q_empty : shared.grad_empty;
  Ring<STAGES> ring;

  for (Ring<1> works;; works.advance()) {
    shared.keys_full.wait(works.parity());
    const int steps = uniform(shared.work.steps);
    if (steps < 0) break;
    const HeldOperand<HELD> own(shared_address(FOR_KEYS ? shared.v : shared.k), PANEL);
    float sums[DIM / 2] = {};

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const u32 q = shared_address(shared.q(ring)), grad = shared_address(shared.grad(ring));
      float product[BLOCK / 2];
      u32 operand[BLOCK / 4];

      first_full[ring.stage()].wait(ring.parity());
      multiply<DIM>(product, own, Operand<K_MAJOR>(FOR_KEYS ? grad : q, PANEL), false);
      wgmma_wait<1>();
      if (step > 0) second_empty[ring.previous_stage()].arrive_as_warp();
      if (FOR_KEYS) {
        make_score_grads(operand, product, shared, ring);
      } else {
        make_weights(operand, product, shared, p, ring.stage());
        shared.grad_full[ring.stage()].wait(ring.parity());
      }
      multiply<BLOCK>(sums, operand, Operand<MN_MAJOR>(FOR_KEYS ? q : grad, PANEL), true);
    }
    const Work work = shared.work;
    shared.keys_empty.arrive_as_warp();
    wgmma_wait<0>();
    pin(sums);
    if (steps > 0) second_empty[ring.previous_stage()].arrive_as_warp();
    const Rows<> out(FOR_KEYS ? p.grad_k : p.grad_v, p.heads, i64(work.batch) * p.rows + work.row, work.head,
                     work.count, work.real, threadIdx.x % WARPGROUP / 32 * 16);
    const float factor = FOR_KEYS ? p.scale : 1.f;
    out.write(sums, factor, factor);
  }
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
attention_backward_keys(const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (const int i = threadIdx.x; i < STAGES) {
    // The keys' warpgroup alone frees the queries: once it has the weights, the other is done with them.
    shared.q_full[i].init(1), shared.q_empty[i].init(4);
    shared.grad_full[i].init(1), shared.grad_empty[i].init(MULTIPLYING_WARPS);
    shared.weights_full[i].init(4);
    if (i == 0) shared.keys_full.init(1), shared.keys_empty.init(MULTIPLYING_WARPS);
  }
  __syncthreads();

  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == 0) {
    shrink_registers<24>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) produce(shared, p);
    if (warp == 1) clear_padding(p);
  } else {
    grow_registers<240>();
    if (warpgroup == 1) consume<false>(shared, p);
    else consume<true>(shared, p);
  }
}
