// The activation's backward pass, rounded to T and quantised: the preactivation's gradient by rows and by columns, and
// the activation by columns, in blocks. Defines: T, SHARED_BYTES, and those of swiglu.cuh.
#include "panel_tiles.cuh"
#include "swiglu.cuh"

static_assert(!INTERLEAVED, "a tile of gates and one of ups must each make whole panels");

// Registers hold one of the three results, and the others wait here for their turn.
struct Shared {
  Vector<T, 8> waiting[2][8][TILE_THREADS];
  TileScratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 2)
swiglu_backward_panels(const T* __restrict__ grad, const T* __restrict__ x, const float* __restrict__ weights,
                       const int* __restrict__ offsets, Panels by_rows, Panels by_columns, Panels activation,
                       float* __restrict__ shares, int experts, int rows, int width) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const u32 across = width / PANEL;
  const int panel = blockIdx.x / across, tile = blockIdx.x % across, column = tile * PANEL + own_column();
  const Span span(offsets, experts, rows, panel);
  if (span.count == 0) return;

  const i64 row = span.first + own_row();
  const bool inside = own_row() < span.count;
  Vector<T, 8> values[8] = {};
  if (inside) {
    constexpr int AHEAD = 4;
    Vector<T, 8> grads[8], gates[8], ups[8];
    float row_weights[8];
#pragma unroll
    for (int next = 0; next < 8 + AHEAD; ++next) {
      if (next < 8) {
        grads[next] = load<8>(grad + (row + next) * width + column);
        gates[next] = load<8>(x + (row + next) * 2 * width + column);
        ups[next] = load<8>(x + (row + next) * 2 * width + width + column);
        row_weights[next] = weights[row + next];
      }
      if (const int i = next - AHEAD; i >= 0) {
        const SwigluGradients<8> results(grads[i].widen(), gates[i].widen(), ups[i].widen(), row_weights[i]);
        values[i] = Vector<T, 8>::narrow(results.first);
        shared.waiting[0][i][threadIdx.x] = Vector<T, 8>::narrow(results.second);
        shared.waiting[1][i][threadIdx.x] = Vector<T, 8>::narrow(results.output);
        const float share = lane_sum<16>(results.weight);
        if (own_column() == 0) shares[(row + i) * across + tile] = share;
      }
    }
  }

#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    if (inside) store_rows(by_rows.from(half * across + tile, span.first), values);
    forget_widened(values);
    store_columns(by_columns.from(panel, half * width + tile * PANEL), values, shared.scratch);
    if (!inside) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = shared.waiting[half][i][threadIdx.x];
  }
  store_block(activation.from(panel, tile * PANEL), values, shared.scratch);
}
