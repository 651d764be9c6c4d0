// Both gradients of a weighted finalize in one pass. A block takes a slot. Defines: T, PER_LANE, TOP_K.
#include "rows.cuh"

constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(WARPS * 32)
finalize_backward(const T* __restrict__ grad, const T* __restrict__ x, const int* __restrict__ index_map,
                  const int* __restrict__ row_slots, const float* __restrict__ weights, T* __restrict__ grad_x,
                  float* __restrict__ grad_weights, int rows, int width) {
  const u32 padding_blocks = (padding_warps(rows, width) + WARPS - 1) / WARPS;
  if (blockIdx.x < padding_blocks) return clear_padding<PER_LANE>(grad_x, row_slots, rows, width, warp_index());

  const i64 slot = blockIdx.x - padding_blocks;
  const i64 row = index_map[slot];
  const float weight = weights[slot];
  float dot = 0.f;
  if (within(row, rows)) {
#pragma unroll 2
    for (int column = threadIdx.x * PER_LANE; column < width; column += WARPS * 32 * PER_LANE) {
      Floats<PER_LANE> upstream = load<PER_LANE>(grad + slot / TOP_K * width + column).widen();
      const Floats<PER_LANE> value = load<PER_LANE>(x + row * width + column).widen();
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        dot += upstream[i] * value[i];
        upstream[i] *= weight;
      }
      store(grad_x + row * width + column, upstream);
    }
  }

  __shared__ float dots[WARPS];
  dot = lane_sum(dot);
  if (lane_index() == 0) dots[threadIdx.x / 32] = dot;
  __syncthreads();
  dot = lane_sum<WARPS>(dots[threadIdx.x % WARPS]);
  if (threadIdx.x == 0) grad_weights[slot] = dot;
}
