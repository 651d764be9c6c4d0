// The grouped GEMM's problem, and the order in which its tiles are taken.
#pragma once
#include "wgmma.cuh"

// What is computed for each expert, whose rows of the sorted buffers lie between two offsets.
enum Form {
  ROWS,             // out[rows] = a[rows] b[expert]
  SWIGLU,           // the same, and its activation
  SWIGLU_BACKWARD,  // the product is the activation's gradient, and goes on through the activation
  WEIGHTS,          // out[expert] = transpose(a[rows]) b[rows]
};

// GATHER names the operand that is read through `row_slots`.
enum Side { NEITHER, SIDE_A, SIDE_B };

constexpr int BOX = 64;  // operands move in square boxes, and offsets are multiples of this
constexpr int BOX_BYTES = BOX * ROW_BYTES;
constexpr int A_BOXES = 2, B_BOXES = 4;
constexpr int TILE_M = A_BOXES * BOX;
constexpr int TILE_N = FORM == SWIGLU ? 2 * BOX : 4 * BOX;  // 128 gates beside their 128 ups

struct Problem {
  const T* gathered;
  const int* row_slots;
  const int* offsets;
  const float* row_weights;
  const T* preactivation;
  const T* bias;
  T* out;
  T* activation;
  float* grad_weights;
  int* tickets;  // counts the tiles taken, beyond each block's first. The FP8 jobs' counters follow
  int experts, rows, tokens;
  int m, n, k;  // the ragged one is unused: k in the WEIGHTS form, else m. With SwiGLU, n is the activation's width
};

constexpr int PRELUDE = -1;

struct Tile {
  int expert, m, m_end, n, k;
  int steps;  // of BOX along k; none once the work is done. Or PRELUDE, for the k-th of those
};

// Numbers the tiles expert by expert, so that an expert's operands meet in L2. A whole warp uses it together.
// Each expert's tiles may follow some `preludes`, which are the caller's to fill with other work.
class Schedule {
  static constexpr u32 BAND = 16;  // tiles that run together cover a patch this high, about square
  const Problem& p;
  const u32 preludes;
  int expert = 0, first = 0;  // the tile numbers of `expert` start at `first`
  int begin, ends;            // its first row; lane l holds the last offset of expert l, modulo 32

 public:
  explicit Schedule(const Problem& p, u32 preludes = 0)
      : p(p), preludes(preludes), begin(offset(0)), ends(offset(1 + lane_index())) {}

  // Numbers must not fall from one call to the next.
  Tile find(u32 number) {
    const u32 across = (p.n + TILE_N - 1u) / TILE_N;
    while (expert < p.experts) {
      const int end = max(begin, __shfl_sync(ALL_LANES, ends, expert));
      if (number - first < preludes) return {expert, 0, 0, 0, int(number - first), PRELUDE};
      const u32 down = ((FORM == WEIGHTS ? p.m : end - begin) + TILE_M - 1u) / TILE_M;
      const u32 index = number - first - preludes;
      if (index < down * across) {
        const u32 top = down > BAND ? index / (BAND * across) * BAND : 0;
        const u32 height = min(BAND, down - top), inner = index - top * across;
        const int m = (top + inner % height) * TILE_M, n = inner / height * TILE_N;
        if (FORM != WEIGHTS) return {expert, begin + m, end, n, 0, ceil_div(p.k, BOX)};
        // An empty expert takes one step past the last row, where both operands read as zeros.
        return {expert, m, p.m, n, begin < end ? begin : p.rows, max(1, (end - begin) / BOX)};
      }
      first += preludes + down * across;
      begin = end;
      if (++expert % 32 == 0) ends = offset(expert + 1 + lane_index());
    }
    return {};
  }

 private:
  // Whatever the offsets hold, tiles stay inside the buffers.
  int offset(int i) const { return min(u32(__ldg(p.offsets + min(i, p.experts))), u32(p.rows)) / BOX * BOX; }
};
