// Copies each token to the rows of its slots, reading it once. Defines: T, PER_LANE, TOP_K.
#include "rows.cuh"

extern "C" __global__ void permute(const T* __restrict__ x, const int* __restrict__ index_map,
                                   const int* __restrict__ row_slots, T* __restrict__ out,
                                   int tokens, int rows, int width) {
  const u32 clearing = padding_warps(rows, width);
  if (warp_index() < clearing) return clear_padding<PER_LANE>(out, row_slots, rows, width, warp_index());

  const Segment<PER_LANE> at(tokens, width, warp_index() - clearing);
  if (!at.inside) return;
  const auto value = load<PER_LANE>(x + at.row * width + at.column);
  int targets[TOP_K];
#pragma unroll
  for (int k = 0; k < TOP_K; ++k) targets[k] = index_map[at.row * TOP_K + k];
#pragma unroll
  for (int k = 0; k < TOP_K; ++k)
    if (within(targets[k], rows)) store(out + i64(targets[k]) * width + at.column, value);
}
