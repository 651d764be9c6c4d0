// weight * f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset) and its derivatives, for the stand-alone
// kernels and the GEMM's epilogues alike.
// Defines, all or none: GATE, ALPHA, LIMIT (0 for none), UP_OFFSET, INTERLEAVED.
//
// N activations come from two pieces of N preactivations: the gates and the ups, or both in turn if INTERLEAVED.
#pragma once
#include "numeric.cuh"

enum Gate { SILU, GELU, GELU_TANH };

#ifndef GATE
constexpr Gate GATE = SILU;
constexpr float ALPHA = 1.f, LIMIT = 0.f, UP_OFFSET = 0.f;
constexpr bool INTERLEAVED = false;
#endif

// Where a row of preactivations has the first piece for an activation's column, and how much later the second.
inline int first_piece(int column) { return INTERLEAVED ? 2 * column : column; }
template <int N> int piece_distance(int width) { return INTERLEAVED ? N : width; }

inline float fast_sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-LOG2_E * x)); }

// Unlike fminf and fmaxf, these keep a NaN.
inline float at_most(float x, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

inline float at_least(float x, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

template <int N> struct Pieces {
  Floats<N> first, second;

  float& gate(int i) { return at(INTERLEAVED ? 2 * i : i); }
  float& up(int i) { return at(INTERLEAVED ? 2 * i + 1 : N + i); }
  float& at(int i) { return i < N ? first[i] : second[i - N]; }
};

// The two factors of one activation.
struct Factors {
  float gated, up;
  float slope;  // of `gated`, without the clamp

  Factors(float gate, float raw_up) : up(raw_up) {
    if (LIMIT > 0.f) {
      gate = at_most(gate, LIMIT);
      up = at_least(at_most(up, LIMIT), -LIMIT);
    }
    if (UP_OFFSET != 0.f) up += UP_OFFSET;
    if (GATE == GELU) {
      const float share = 0.5f + 0.5f * erff(gate * 0.70710678f);
      gated = gate * share;
      slope = share + gate * 0.39894228f * fast_exp2(-0.5f * LOG2_E * gate * gate);
    } else {
      // (1 + tanh(z)) / 2 is the sigmoid of 2z.
      constexpr float LINEAR = 1.59576912f, CUBIC = LINEAR * 0.044715f;
      const float share = fast_sigmoid(gate * (GATE == SILU ? ALPHA : LINEAR + CUBIC * gate * gate));
      gated = gate * share;
      slope = share + gated * (1.f - share) * (GATE == SILU ? ALPHA : LINEAR + 3.f * CUBIC * gate * gate);
    }
  }
};

template <int N> Floats<N> activate(const Floats<N>& first, const Floats<N>& second, float weight) {
  Pieces<N> in = {first, second};
  Floats<N> out;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Factors factors(in.gate(i), in.up(i));
    out[i] = factors.gated * factors.up * weight;
  }
  return out;
}

template <int N> struct SwigluGradients : Pieces<N> {
  float weight = 0.f;  // these elements' share of the row's
  Floats<N> output;    // the forward result again, which is cheaper to recompute than to keep

  SwigluGradients(const Floats<N>& grad, const Floats<N>& first, const Floats<N>& second, float weight_in) {
    Pieces<N> in = {first, second};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Factors factors(in.gate(i), in.up(i));
      const float plain = factors.gated * factors.up;
      const float scaled = grad[i] * weight_in;
      this->gate(i) = LIMIT == 0.f || in.gate(i) <= LIMIT ? scaled * factors.up * factors.slope : 0.f;
      this->up(i) = LIMIT == 0.f || fabsf(in.up(i)) <= LIMIT ? scaled * factors.gated : 0.f;
      weight += grad[i] * plain;
      output[i] = plain * weight_in;
    }
  }
};
