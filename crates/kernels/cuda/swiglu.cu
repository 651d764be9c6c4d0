// The activation, times the row's weight if given. With `gate` at `width` and not 0, the halves change places.
// Defines: T, PER_LANE, and those of swiglu.cuh.
#include "rows.cuh"
#include "swiglu.cuh"

extern "C" __global__ void swiglu(const T* __restrict__ x, const float* __restrict__ weights, T* __restrict__ out,
                                  int rows, int width, int gate) {
  const Segment<PER_LANE> at(rows, width);
  if (!at.inside) return;
  const T* in = x + at.row * 2 * width + first_piece(at.column);
  const auto first = load<PER_LANE>(in + gate), second = load<PER_LANE>(in + piece_distance<PER_LANE>(width) - gate);
  store(out + at.row * width + at.column, activate(first.widen(), second.widen(), weights ? weights[at.row] : 1.f));
}
