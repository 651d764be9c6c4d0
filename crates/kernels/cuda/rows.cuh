// How the memory-bound kernels divide a matrix: a warp takes one segment of one row, N elements to a lane.
#pragma once
#include "numeric.cuh"

inline u32 warp_index() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

template <int N> struct Segment {
  i64 row;
  int column;   // this lane's first
  bool inside;  // whether this lane has elements

  Segment(int rows, int width, u32 warp = warp_index()) {
    const u32 per_row = ceil_div(width, 32 * N);
    row = warp / per_row;
    column = (warp % per_row * 32 + lane_index()) * N;
    inside = row < rows && column < width;
  }
};

// Kernels that scatter tokens give their first warps this job, so that every row of their output is written.
// Padding rows come in a few runs, so wide ones are shared among warps.
constexpr int PADDING_ROWS_PER_WARP = 8, PADDING_COLUMNS_PER_WARP = 2048;

inline u32 padding_warps(int rows, int width) {
  return u32(ceil_div(rows, PADDING_ROWS_PER_WARP)) * max(ceil_div(width, PADDING_COLUMNS_PER_WARP), 1);
}

template <int N, class E> void clear_padding(E* out, const int* row_slots, int rows, int width, u32 warp) {
  const u32 across = padding_warps(1, width);
  const i64 first = i64(warp / across) * PADDING_ROWS_PER_WARP;
  const int left = warp % across * PADDING_COLUMNS_PER_WARP, right = min(left + PADDING_COLUMNS_PER_WARP, width);
  const int lane = lane_index();
  const bool has_row = lane < PADDING_ROWS_PER_WARP && first + lane < rows;
  u32 padding = __ballot_sync(ALL_LANES, has_row && row_slots[first + lane] < 0);
  for (; padding; padding &= padding - 1) {
    E* row = out + (first + __ffs(padding) - 1) * width;
    for (int column = left + lane * N; column < right; column += 32 * N) store(row + column, Vector<E, N>{});
  }
}
