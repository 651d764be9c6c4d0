// Quantises the sorted buffer by rows, by columns or both. With `row_slots`, it is gathered from the tokens in `x`.
// Defines: T, TOP_K, IN_BLOCKS (a tile's columns share a scale), TILES_PER_BLOCK.
#include "panel_tiles.cuh"

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 3)
sorted_panels(const T* __restrict__ x, const int* __restrict__ row_slots, const int* __restrict__ offsets,
              Panels by_rows, Panels by_columns, int experts, int tokens, int rows, int width) {
  __shared__ TileScratch scratch;
  const u32 tiles = ceil_div(width, PANEL), panels = first_panel(experts, rows);
  // Blocks that run together take the same columns, so that L2 still has a token when its next slot comes.
  const int panel = blockIdx.x % panels, first_tile = blockIdx.x / panels * TILES_PER_BLOCK;
  const Span span(offsets, experts, rows, panel);
  if (span.count == 0) return;

  const bool inside = own_row() < span.count;
  int sources[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = span.first + own_row() + i, slot = !inside ? -1 : row_slots ? row_slots[row] : row;
    sources[i] = within(slot, tokens * TOP_K) ? int(u32(slot) / TOP_K) : -1;
  }

#pragma unroll 1
  for (int tile = first_tile; tile < min(first_tile + TILES_PER_BLOCK, int(tiles)); ++tile) {
    const int column = tile * PANEL + own_column();
    Vector<T, 8> values[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (sources[i] >= 0 && column < width) values[i] = load<8>(x + i64(sources[i]) * width + column);
    if (by_rows.data && inside) store_rows(by_rows.from(tile, span.first), values);
    if (!by_columns.data) continue;
    forget_widened(values);
    if (IN_BLOCKS) store_block(by_columns.from(panel, tile * PANEL), values, scratch);
    else store_columns(by_columns.from(panel, tile * PANEL), values, scratch);
  }
}
