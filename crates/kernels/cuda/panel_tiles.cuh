// Quantising a tile of 128 x 128 into panels, by its rows or by its columns. Each of 256 threads holds 8 x 8 elements.
#pragma once
#include "panels.cuh"

constexpr int TILE_THREADS = 256;

inline int own_row() { return threadIdx.x / 16 * 8; }
inline int own_column() { return threadIdx.x % 16 * 8; }

struct Panels {
  e4m3* data;  // null if they are not wanted
  float* scales;
  int lines;

  // The rest of a panel, from `line` on.
  Panels from(i64 panel, int line) const {
    const i64 skipped = panel * lines + line;
    return {data + skipped * PANEL, scales + skipped, lines - line};
  }
};

// The sorted buffer's rows that make up one panel of a sum over rows: 128 or 64 of one expert's, or none.
struct Span {
  int first, count;

  // Whatever the offsets hold, the rows lie inside the buffer. The whole warp must call this.
  Span(const int* offsets, int experts, int rows, int panel) {
    const auto offset = [&](int i) { return int(min(u32(__ldg(offsets + i)), u32(rows))) / 64 * 64; };
    int begun = 0;
#pragma unroll 4
    for (int e = lane_index(); e < experts; e += 32) begun += first_panel(e, offset(e)) <= panel;
    const int expert = max(__reduce_add_sync(ALL_LANES, begun) - 1, 0), begin = offset(expert);
    const int earlier = panel - first_panel(expert, begin);
    const i64 left = offset(expert + 1) - begin - i64(earlier) * PANEL;
    count = earlier < 0 || left <= 0 ? 0 : min(left, i64(PANEL));
    first = count ? begin + earlier * PANEL : 0;
  }
};

struct TileScratch {
  uint2 transposed[PANEL][16];
  Vector<T, 8> largest[TILE_THREADS / 32][16];
  Floats<8> inverses[16];
  float warp_largest[TILE_THREADS / 32];
};

// The floor keeps the inverse finite, so a block of zeros stays zeros.
inline float scale_of(float largest) { return fmaxf(largest * (1.f / 448.f), 0x1p-126f); }

// For both elements of a pair, the larger magnitude, with any sign. A NaN is passed over.
template <class E> u32 larger(u32 a, u32 b);

template <> inline u32 larger<bf16>(u32 a, u32 b) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <> inline u32 larger<f16>(u32 a, u32 b) {
  asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

inline float largest_of(const Vector<T, 8>& values) {
  const u32* words = values.words;
  const float2 pair = unpack<T>(larger<T>(larger<T>(words[0], words[1]), larger<T>(words[2], words[3])));
  return fmaxf(fabsf(pair.x), fabsf(pair.y));
}

inline float largest_of(const Vector<T, 8> (&values)[8]) {
  Vector<T, 8> largest = values[0];
#pragma unroll
  for (int i = 4; i < 32; ++i) largest.words[i % 4] = larger<T>(largest.words[i % 4], values[i / 4].words[i % 4]);
  return fmaxf(largest_of(largest), 0.f);
}

inline Vector<e4m3, 8> quantized(Floats<8> values, float inverse) {
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= inverse;
  return Vector<e4m3, 8>::narrow(values);
}

// Magnitudes have the order of their bits. None may be NaN.
inline float warp_max(float magnitude) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(magnitude)));
}

// The scale of the whole tile. All its threads must call it, and synchronise before they do again.
inline float tile_scale(float own_largest, TileScratch& scratch) {
  const float largest = warp_max(own_largest);
  if (lane_index() == 0) scratch.warp_largest[threadIdx.x / 32] = largest;
  __syncthreads();
  return scale_of(warp_max(scratch.warp_largest[lane_index() % 8]));
}

// Quantises this thread's rows, as parts of lines. The whole warp must call it.
inline void store_rows(Panels to, const Vector<T, 8> (&values)[8]) {
  float largest[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) largest[i] = largest_of(values[i]);
  // At each exchange a lane gives away half of its rows, until lanes 2i and 2i + 1 of the 16 have row i.
#pragma unroll
  for (int kept = 4; kept > 0; kept /= 2) {
    const bool later = threadIdx.x & 2 * kept;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = __shfl_xor_sync(ALL_LANES, later ? largest[i] : largest[i + kept], 2 * kept);
      largest[i] = fmaxf(later ? largest[i + kept] : largest[i], given);
    }
  }
  const float scale = scale_of(lane_max<2>(largest[0])), inverse = __frcp_rn(scale);
  if (threadIdx.x % 2 == 0) to.scales[threadIdx.x / 2] = scale;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    store(to.data + (own_row() + i) * PANEL + own_column(),
          quantized(values[i].widen(), __shfl_sync(ALL_LANES, inverse, 2 * i, 16)));
}

// Column j of 8 x 8 bytes. Neighbouring columns share the first four permutations.
inline uint2 column_of(const Vector<e4m3, 8> (&bytes)[8], int j) {
  u32 pairs[4];  // of two rows: an even column's bytes, then the next column's
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = __byte_perm(bytes[2 * i].words[j / 4], bytes[2 * i + 1].words[j / 4], j & 2 ? 0x7362 : 0x5140);
  const u32 halves = j % 2 ? 0x7632 : 0x5410;
  return {__byte_perm(pairs[0], pairs[1], halves), __byte_perm(pairs[2], pairs[3], halves)};
}

// Stores the tile's columns as lines. All its threads must call it.
inline void store_transposed(Panels to, const Vector<e4m3, 8> (&bytes)[8], TileScratch& scratch) {
  const int down = threadIdx.x / 16, across = threadIdx.x % 16;
#pragma unroll
  for (int j = 0; j < 8; ++j) scratch.transposed[8 * across + j][down ^ across] = column_of(bytes, j);
  __syncthreads();
#pragma unroll
  for (int line = down, i = 0; i < 8; ++i, line += 16)
    if (line < to.lines)
      reinterpret_cast<uint2*>(to.data)[line * 16 + across] = scratch.transposed[line][across ^ line / 8];
}

// The same, quantising first with one scale for the tile. This and the next may follow each other at once.
inline void store_block(Panels to, const Vector<T, 8> (&values)[8], TileScratch& scratch) {
  const float scale = tile_scale(largest_of(values), scratch), inverse = __frcp_rn(scale);
  if (threadIdx.x < min(PANEL, to.lines)) to.scales[threadIdx.x] = scale;
  Vector<e4m3, 8> bytes[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) bytes[i] = quantized(values[i].widen(), inverse);
  store_transposed(to, bytes, scratch);
}

// With a scale for each column.
inline void store_columns(Panels to, const Vector<T, 8> (&values)[8], TileScratch& scratch) {
  Vector<T, 8> largest = values[0];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    u32& word = largest.words[j];
#pragma unroll
    for (int i = 1; i < 8; ++i) word = larger<T>(word, values[i].words[j]);
    word = larger<T>(word, __shfl_xor_sync(ALL_LANES, word, 16));
  }
  if (lane_index() < 16) scratch.largest[threadIdx.x / 32][lane_index()] = largest;
  __syncthreads();
  if (const int line = threadIdx.x; line < PANEL) {
    float most = 0.f;
#pragma unroll
    for (int warp = 0; warp < TILE_THREADS / 32; ++warp) {
      const float2 pair = unpack<T>(scratch.largest[warp][line / 8].words[line % 8 / 2]);
      most = fmaxf(most, fabsf(line % 2 ? pair.y : pair.x));
    }
    const float scale = scale_of(most);
    scratch.inverses[line / 8][line % 8] = __frcp_rn(scale);
    if (line < to.lines) to.scales[line] = scale;
  }
  __syncthreads();
  const Floats<8> inverses = scratch.inverses[threadIdx.x % 16];
  Vector<e4m3, 8> bytes[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    Floats<8> row = values[i].widen();
#pragma unroll
    for (int j = 0; j < 8; ++j) row[j] *= inverses[j];
    bytes[i] = Vector<e4m3, 8>::narrow(row);
  }
  store_transposed(to, bytes, scratch);
}

// A stack of matrices by rows, by columns or both, with one scale for each tile.
struct WeightPanels {
  Panels by_rows, by_columns;  // each has its `lines` even if it is not wanted

  int across() const { return ceil_div(by_columns.lines, PANEL); }
  int down() const { return ceil_div(by_rows.lines, PANEL); }

  // All of the tile's threads must call it, and may again at once.
  template <class Row> void store(const Row (&values)[8], i64 expert, int x, int y, TileScratch& scratch) const {
    const float scale = tile_scale(largest_of(values), scratch), inverse = __frcp_rn(scale);
    Vector<e4m3, 8> bytes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes[i] = quantized(values[i].widen(), inverse);
    if (by_rows.data) {
      const Panels to = by_rows.from(expert * across() + x, y * PANEL);
      if (threadIdx.x < min(PANEL, to.lines)) to.scales[threadIdx.x] = scale;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (own_row() < to.lines) ::store(to.data + (own_row() + i) * PANEL + own_column(), bytes[i]);
    }
    if (!by_columns.data) return __syncthreads();
    const Panels to = by_columns.from(expert * down() + y, x * PANEL);
    if (threadIdx.x < min(PANEL, to.lines)) to.scales[threadIdx.x] = scale;
    store_transposed(to, bytes, scratch);
  }
};

// Keeps the compiler from holding on to the widened values, which take twice the registers.
inline void forget_widened(Vector<T, 8> (&values)[8]) {
#pragma unroll
  for (int i = 0; i < 32; ++i) asm volatile("" : "+r"(values[i / 4].words[i % 4]));
}
