// Before the backward pass: each query's statistics, and zeros in the sums for its gradient. A thread block takes a
// block of queries of one head. Defines: T, DIM.
#include "attention_tiles.cuh"

constexpr int THREADS = MULTIPLYING_WARPS * 32;  // a warp clears each part of the sums
constexpr int LANES = DIM / 8;  // to a row

extern "C" __global__ void __launch_bounds__(THREADS)
attention_prepare(const __grid_constant__ Source grad, const T* __restrict__ out, const float* __restrict__ log_sums,
                  Plan plan, BlockStatistics* __restrict__ statistics, SlabSums* __restrict__ sums,
                  int rows, int heads) {
  const QueryBlock block(plan, heads);
  if (!block.live) return;

#pragma unroll
  for (int i = threadIdx.x; i < BLOCK * LANES; i += THREADS) {
    const int own = i / LANES, column = i % LANES * 8, row = block.row + own;
    float dot = 0.f, log_sum = INFINITY;
    if (block.real[own]) {
      const auto a = load<8>(grad.view.at(block.batch, row, block.head) + column).widen();
      const auto b = load<8>(out + ((i64(block.batch) * rows + row) * heads + block.head) * DIM + column).widen();
      log_sum = log_sums[(i64(block.batch) * heads + block.head) * rows + row];
#pragma unroll
      for (int j = 0; j < 8; ++j) dot += a[j] * b[j];
    }
    if (is_large(log_sum)) plan.tallies->large_scores = true;
    dot = lane_sum<LANES>(dot);
    if (column == 0) statistics[block.index].log_sums[own] = log_sum, statistics[block.index].dots[own] = dot;
  }

  const int warp = threadIdx.x / 32;
  if (slab_of(warp) * SLAB >= block.count) return;
#pragma unroll
  for (int j = 0; j < 8; ++j) sums[block.sums + sums_offset(plan, warp)].parts[j][lane_index()] = {};
}
