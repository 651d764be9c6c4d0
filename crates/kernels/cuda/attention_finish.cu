// After the backward pass: from the fp32 sums to the queries' gradient. A thread block takes a block of queries of
// one head. Defines: T, DIM, VALUE_DIM.
#include "attention_tiles.cuh"

template <int COUNT> void read_sums(float (&values)[COUNT], const SlabSums& sums, int first) {
#pragma unroll
  for (int j = 0; j < COUNT / 4; ++j) {
    const float4 part = sums.parts[first + j][lane_index()];
    values[4 * j] = part.x;
    values[4 * j + 1] = part.y;
    values[4 * j + 2] = part.z;
    values[4 * j + 3] = part.w;
  }
}

extern "C" __global__ void __launch_bounds__(MULTIPLYING_WARPS * 32)
attention_finish(const SlabSums* __restrict__ sums, const int* __restrict__ turns, Plan plan, T* __restrict__ grad_q,
                 int rows, int heads, float scale) {
  __shared__ alignas(128) u8 patches[MULTIPLYING_WARPS][16 * ROW_BYTES];
  const QueryBlock block(plan, heads);
  const int warp = threadIdx.x / 32, first = slab_of(warp) * SLAB;
  if (!block.live || first >= block.count) return;

  const SlabSums& own = sums[block.sums + sums_offset(plan, warp)];
  float values[32], rest[16];
  read_sums(values, own, 0);
  if constexpr (PART > 64) read_sums(rest, own, 8);
  Rows<> out(grad_q, heads, i64(block.batch) * rows + block.row, block.head, block.count, block.real, first);
  if (turns && turns[block.sums + sums_offset(plan, warp / 4 * 4)] == 0) out.real = 0;  // no tile wrote these sums
  T* const row = out.data;
  out.data = row + panel_of(warp) * 64;
  out.write(values, scale, scale, shared_address(patches[warp]));
  if constexpr (PART > 64) {
    out.data = row + 128 + panel_of(warp) * 32;
    out.write(rest, scale, scale);
  }
}
