// Before the backward pass: each query's statistics, its share of the sink's gradient, and zeros in the sums for its
// own gradient, or else in their turns. A SPLIT pass has neither. A thread block takes a block of queries of one head.
// Defines: T, DIM, VALUE_DIM.
#include "attention_tiles.cuh"

constexpr int THREADS = MULTIPLYING_WARPS * 32;  // a warp clears each part of the sums
constexpr int LANES = VALUE_DIM / 8;  // to a row

extern "C" __global__ void __launch_bounds__(THREADS)
attention_prepare(View grad, const T* __restrict__ out, const float* __restrict__ log_sums,
                  const float* __restrict__ grad_log_sums, const float* __restrict__ sinks, Plan plan,
                  BlockStatistics* __restrict__ statistics, SlabSums* __restrict__ sums, int* __restrict__ turns,
                  float* __restrict__ sink_shares, int rows, int heads) {
  const QueryBlock block(plan, heads);
  if (!block.live) return;

#pragma unroll
  for (int i = threadIdx.x; i < BLOCK * LANES; i += THREADS) {
    const int own = i / LANES, column = i % LANES * 8, row = block.row + own;
    const i64 query = (i64(block.batch) * heads + block.head) * rows + row;
    float dot = 0.f, log_sum = INFINITY;
    if (block.real[own]) {
      const auto a = load<8>(grad.at(block.batch, row, block.head) + column).widen();
      const auto b = load<8>(out + ((i64(block.batch) * rows + row) * heads + block.head) * VALUE_DIM + column).widen();
      log_sum = log_sums[query];
#pragma unroll
      for (int j = 0; j < 8; ++j) dot += a[j] * b[j];
    }
    if (is_large(log_sum)) plan.tallies->large_scores = true;
    dot = lane_sum<LANES>(dot);
    if (column > 0) continue;
    if (log_sum != INFINITY) {
      if (grad_log_sums) dot -= grad_log_sums[query] * LOG2_E;
      if (sinks) sink_shares[query] = -dot * exp2f(__fmul_rn(sinks[block.head], LOG2_E) - log_sum);
    }
    statistics[block.index].log_sums[own] = log_sum;
    statistics[block.index].dots[own] = dot;
  }

  const int warp = threadIdx.x / 32;
  if (SPLIT || slab_of(warp) * SLAB >= block.count) return;
  const int index = block.sums + sums_offset(plan, warp);
  if (turns) {
    turns[index] = 0;
    return;
  }
#pragma unroll
  for (int j = 0; j < PART / 8; ++j) sums[index].parts[j][lane_index()] = {};
}
