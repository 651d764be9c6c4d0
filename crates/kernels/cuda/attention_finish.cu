// After the backward pass: from the fp32 sums to the queries' gradient. A thread block takes a block of queries of
// one head. Defines: T, DIM.
#include "attention_tiles.cuh"

extern "C" __global__ void __launch_bounds__(MULTIPLYING_WARPS * 32)
attention_finish(const SlabSums* __restrict__ sums, Plan plan, T* __restrict__ grad_q,
                 int rows, int heads, float scale) {
  __shared__ alignas(128) u8 patches[MULTIPLYING_WARPS][16 * ROW_BYTES];
  const QueryBlock block(plan, heads);
  const int warp = threadIdx.x / 32, first = slab_of(warp) * SLAB;
  if (!block.live || first >= block.count) return;

  float values[32];
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const float4 part = sums[block.sums + sums_offset(plan, warp)].parts[j][lane_index()];
    values[4 * j] = part.x, values[4 * j + 1] = part.y, values[4 * j + 2] = part.z, values[4 * j + 3] = part.w;
  }
  Rows out(grad_q, heads, i64(block.batch) * rows + block.row, block.head, block.count, block.real, first);
  out.data += panel_of(warp) * 64;
  out.write(values, scale, scale, shared_address(patches[warp]));
}
