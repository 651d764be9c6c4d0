// The activation times its row's weight, rounded to T and quantised by rows. Defines: T, and those of swiglu.cuh.
#include "panel_tiles.cuh"
#include "swiglu.cuh"

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 2)
swiglu_panels(const T* __restrict__ x, const float* __restrict__ weights, const int* __restrict__ offsets,
              Panels by_rows, int experts, int rows, int width) {
  const u32 across = ceil_div(width, PANEL);
  const int tile = blockIdx.x % across, column = tile * PANEL + own_column();
  const Span span(offsets, experts, rows, blockIdx.x / across);
  if (own_row() >= span.count) return;

  const i64 row = span.first + own_row();
  Vector<T, 8> first[8] = {}, second[8] = {};
  float row_weights[8] = {};
  if (column < width) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const T* from = x + (row + i) * 2 * width + first_piece(column);
      first[i] = load<8>(from);
      second[i] = load<8>(from + piece_distance<8>(width));
      row_weights[i] = weights[row + i];
    }
  }
  Vector<T, 8> values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = Vector<T, 8>::narrow(activate(first[i].widen(), second[i].widen(), row_weights[i]));
  store_rows(by_rows.from(tile, span.first), values);
}
