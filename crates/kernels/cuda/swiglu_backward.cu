// The gradient of swiglu. With weights it also writes the forward result, and each segment's share of the weight's
// gradient. Defines: T, PER_LANE, WEIGHTED, and those of swiglu.cuh.
#include "rows.cuh"
#include "swiglu.cuh"

extern "C" __global__ void swiglu_backward(const T* __restrict__ grad, const T* __restrict__ x,
                                           const float* __restrict__ weights, T* __restrict__ grad_x,
                                           T* __restrict__ output, float* __restrict__ grad_weights,
                                           int rows, int width, int gate) {
  const Segment<PER_LANE> at(rows, width);
  float share = 0.f;
  if (at.inside) {
    const i64 narrow = at.row * width + at.column, wide = at.row * 2 * width + first_piece(at.column);
    const i64 first_at = wide + gate, second_at = wide + piece_distance<PER_LANE>(width) - gate;
    const auto upstream = load<PER_LANE>(grad + narrow);
    const auto first = load<PER_LANE>(x + first_at), second = load<PER_LANE>(x + second_at);
    const float weight = WEIGHTED ? weights[at.row] : 1.f;
    const SwigluGradients<PER_LANE> grads(upstream.widen(), first.widen(), second.widen(), weight);
    store(grad_x + first_at, grads.first);
    store(grad_x + second_at, grads.second);
    if (WEIGHTED) store(output + narrow, grads.output);
    share = grads.weight;
  }
  if (!WEIGHTED) return;
  share = lane_sum(share);
  if (at.inside && lane_index() == 0) grad_weights[warp_index()] = share;
}
