// Quantises a stack of matrices with one scale for each 128 x 128 elements, for sums along its rows, its columns or
// both. Defines: T, and WIDE if the elements are f32 instead.
#include "panel_tiles.cuh"

struct alignas(16) WideRow {
  Floats<8> values;
  Floats<8> widen() const { return values; }
};

inline float largest_of(const WideRow (&rows)[8]) {
  float most = 0.f;
#pragma unroll
  for (int i = 0; i < 64; ++i) most = fmaxf(most, fabsf(rows[i / 8].values[i % 8]));
  return most;
}

#if WIDE
using Row = WideRow;
#else
using Row = Vector<T, 8>;
#endif

extern "C" __global__ void __launch_bounds__(TILE_THREADS, WIDE ? 2 : 4)
weight_panels(const Row* __restrict__ stack, WeightPanels panels) {
  __shared__ TileScratch scratch;
  const int height = panels.by_rows.lines, width = panels.by_columns.lines;
  const u32 across = panels.across(), down = panels.down();
  const int x = blockIdx.x % across, y = blockIdx.x / across % down;
  const i64 expert = blockIdx.x / across / down;
  const int row = y * PANEL + own_row(), column = x * PANEL + own_column();

  Row values[8] = {};
  if (row < height && column < width) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = stack[((expert * height + row + i) * width + column) / 8];
  }
  panels.store(values, expert, x, y, scratch);
}
