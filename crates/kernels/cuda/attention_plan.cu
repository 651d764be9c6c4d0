// Writes the plan, a block to each sequence. A packed batch has two sequences more, without real tokens, for the
// rows before its first and after its last.
#include "sequences.cuh"

constexpr int THREADS = 1024;

struct Extent {
  const u8* mask;     // [batch, rows], or null
  const int* bounds;  // [sequences + 1], or null
  int rows;
};

// The block's largest value, of those that are not negative.
inline int block_max(int value) {
  __shared__ int maxima[THREADS / 32];
  value = __reduce_max_sync(ALL_LANES, max(value, 0));
  __syncthreads();
  if (lane_index() == 0) maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, maxima[lane_index()]);
}

// Finds this block's span, and writes its tiles' bits.
inline Span measure(const Extent& extent, Entry* table, int table_tiles) {
  const int index = blockIdx.x, last = gridDim.x - 1;
  const int tiles = ceil_div(extent.rows, TILE);
  Span span = {0, extent.rows, 0, 0, index * tiles, tiles, index * ceil_div(extent.rows, SLAB)};
  if (extent.bounds) {
    // Bounds are clamped and made to rise, so that spans never overlap, whatever the bounds hold.
    int before = 0;
    for (int i = threadIdx.x; i < index; i += THREADS) before = max(before, extent.bounds[i]);
    span.origin = min(block_max(before), extent.rows);
    const int stop = index == last ? extent.rows : min(max(extent.bounds[index], span.origin), extent.rows);
    span.length = stop - span.origin;
    span.tile = span.origin / TILE + index;
    span.slab = span.origin / SLAB + index;
    span.tiles = (index == last ? table_tiles : stop / TILE + index + 1) - span.tile;
  }

  const bool filler = extent.bounds && (index == 0 || index == last);
  int from_end = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < span.tiles * TILE; row += THREADS) {
    const bool real = !filler && row < span.length && (!extent.mask || extent.mask[i64(index) * extent.rows + row]);
    const u32 word = __ballot_sync(ALL_LANES, real);
    if (lane_index() == 0) reinterpret_cast<u32*>(&table[span.tile + row / TILE].real)[row % TILE / 32] = word;
    if (!real) continue;
    span.end = row + 1;
    from_end = max(from_end, span.length - row);
  }
  span.end = block_max(span.end);
  span.first = min(span.length - block_max(from_end), span.end);
  return span;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_plan(Extent queries, Extent keys, Plan plan) {
  const Sequence sequence = {queries.bounds ? 0 : int(blockIdx.x), measure(queries, plan.queries, plan.query_tiles),
                             measure(keys, plan.keys, plan.key_tiles)};
  for (int i = threadIdx.x; i < sequence.queries.tiles; i += THREADS)
    plan.queries[sequence.queries.tile + i].sequence = sequence;
  for (int i = threadIdx.x; i < sequence.keys.tiles; i += THREADS)
    plan.keys[sequence.keys.tile + i].sequence = sequence;
  if (blockIdx.x == 0 && threadIdx.x == 0) *plan.tallies = {};
}
