// Quantises a stack of matrices with one scale for each 128 x 128 elements, for sums along its rows, its columns or
// both. Defines: T, and WIDE if the elements are f32 instead.
#include "panel_tiles.cuh"

struct alignas(16) WideRow {
  Floats<8> values;
  Floats<8> widen() const { return values; }
};

inline float largest_of(const WideRow& row) {
  float most = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) most = fmaxf(most, fabsf(row.values[i]));
  return most;
}

#if WIDE
using Row = WideRow;
#else
using Row = Vector<T, 8>;
#endif

extern "C" __global__ void __launch_bounds__(TILE_THREADS, WIDE ? 2 : 4)
weight_panels(const Row* __restrict__ stack, Panels by_rows, Panels by_columns, int height, int width) {
  __shared__ TileScratch scratch;
  const u32 across = ceil_div(width, PANEL), down = ceil_div(height, PANEL);
  const int x = blockIdx.x % across, y = blockIdx.x / across % down;
  const i64 expert = blockIdx.x / across / down;
  const int row = y * PANEL + own_row(), column = x * PANEL + own_column();

  Row values[8] = {};
  if (row < height && column < width) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = stack[((expert * height + row + i) * width + column) / 8];
  }
  float largest = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = fmaxf(largest, largest_of(values[i]));
  const float scale = tile_scale(largest, scratch), inverse = __frcp_rn(scale);

  Vector<e4m3, 8> bytes[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) bytes[i] = quantized(values[i].widen(), inverse);
  if (by_rows.data) {
    const Panels to = by_rows.from(expert * across + x, y * PANEL);
    if (threadIdx.x < min(PANEL, to.lines)) to.scales[threadIdx.x] = scale;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (row < height) store(to.data + (own_row() + i) * PANEL + own_column(), bytes[i]);
  }
  if (by_columns.data) {
    const Panels to = by_columns.from(expert * down + y, x * PANEL);
    if (threadIdx.x < min(PANEL, to.lines)) to.scales[threadIdx.x] = scale;
    store_transposed(to, bytes, scratch);
  }
}
