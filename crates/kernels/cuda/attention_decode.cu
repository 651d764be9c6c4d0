// Attention for one query a sequence, which memory bounds. A cluster of blocks takes up to 16 query heads that share a
// key head, as the rows of its products. Its warps take turns at chunks of 16 keys, which go from global memory
// straight into registers, and merge their softmaxes at the end. Defines: T, DIM, VALUE_DIM, SPLITS, SHARED_BYTES.
//
// A product's sum runs in any order, and its columns may stand for any of the result's. So a lane always loads 16
// adjacent bytes, whichever elements the instruction's layout would give it.
#include "attention_tiles.cuh"

static_assert(DIM <= 128 && VALUE_DIM == DIM);
constexpr int WARPS = 8, PARTS = SPLITS * WARPS;
constexpr int ROWS = 16, CHUNK = 16;

// One warp's softmax over its own keys.
struct Part {
  float sums[ROWS][DIM + 2];  // padded against bank conflicts
  float peaks[ROWS], totals[ROWS];
};
static_assert(WARPS * sizeof(Part) <= SHARED_BYTES);

using Eight = Vector<T, 8>;

inline Eight load_if(bool real, const T* from) { return real ? load<8>(from) : Eight{}; }

#define MMA_NAME(type) "mma.sync.aligned.m16n8k16.row.col.f32." QUOTED(type) "." QUOTED(type) ".f32"

// d += a b, for a of 16 x 16 and b of 16 x 8.
inline void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile(MMA_NAME(T) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : SUMS_4(0) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The part of the cluster's warp `index`, given this block's.
inline const Part& part_of(const Part* own, int index) {
  const Part* part = own + index % WARPS;
  if (SPLITS > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(part) : "r"(index / WARPS));
  return *part;
}

// The weight of a score beside its row's peak, which is -INFINITY until the row has met a key.
inline float weight(float score, float peak, float scale) {
  return fast_exp2((score - (peak == -INFINITY ? 0.f : peak)) * scale);
}

// A bit for each real key of a chunk.
inline u32 real_keys(const u8* mask, int chunk, int keys) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0, key = chunk * CHUNK; i < CHUNK; ++i, ++key) bits |= u32(key < keys && (!mask || mask[key])) << i;
  return bits;
}

// A lane has rows `major` and `major + 8`.
class Softmax {
  const int major = lane_index() / 4, minor = lane_index() % 4;
  Eight q[2][DIM / 32];
  float sums[DIM / 8][4] = {}, peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {};

 public:
  Softmax(const T* queries, i64 stride, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int i = 0, row = major + 8 * half; i < DIM / 32; ++i)
        q[half][i] = load_if(row < rows, queries + row * stride + 32 * i + 8 * minor);
  }

  // Keys that are not real are never read, since they may hold anything.
  void take_chunk(const T* keys, i64 key_stride, const T* values, i64 value_stride, u32 real, float scale) {
    const auto own_key = [&](int j) { return j / 2 * 8 + 2 * minor + j % 2; };
    Eight k[2][DIM / 32], v[4][DIM / 64];
#pragma unroll
    for (int j = 0; j < 2; ++j)
#pragma unroll
      for (int i = 0, key = major + 8 * j; i < DIM / 32; ++i)
        k[j][i] = load_if(real >> key & 1, keys + key * key_stride + 32 * i + 8 * minor);
#pragma unroll
    for (int j = 0; j < 4; ++j)
#pragma unroll
      for (int i = 0; i < DIM / 64; ++i)
        v[j][i] = load_if(real >> own_key(j) & 1, values + own_key(j) * value_stride + 64 * i + 8 * major);
    // Never true. Without a branch, ptxas loads the values only once the keys have come.
    if (!__any_sync(ALL_LANES, real)) return;

    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i)
#pragma unroll
      for (int j = 0, w = i % 2 * 2; j < 2; ++j) {
        const auto &upper = q[0][i / 2].words, &lower = q[1][i / 2].words, &key = k[j][i / 2].words;
        mma(scores[j], upper[w], lower[w], upper[w + 1], lower[w + 1], key[w], key[w + 1]);
      }

    u32 weights[2][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row[4], peak = peaks[half];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        row[j] = real >> own_key(j) & 1 ? scores[j / 2][2 * half + j % 2] : -INFINITY;
        peak = fmaxf(peak, row[j]);
      }
      peak = lane_max<4>(peak);
      const float correction = weight(peaks[half], peak, scale);
      peaks[half] = peak, totals[half] *= correction;
#pragma unroll
      for (int i = 0; i < DIM / 4; ++i) sums[i / 2][2 * half + i % 2] *= correction;
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[half] += row[j] = weight(row[j], peak, scale);
      weights[half][0] = pack<T>(row[0], row[1]);
      weights[half][1] = pack<T>(row[2], row[3]);
    }

#pragma unroll
    for (int i = 0; i < DIM / 8; ++i) {
      const auto pair = [&](int j) {
        return __byte_perm(v[j][i / 8].words[i % 8 / 2], v[j + 1][i / 8].words[i % 8 / 2], i % 2 ? 0x7632 : 0x5410);
      };
      mma(sums[i], weights[0][0], weights[1][0], weights[0][1], weights[1][1], pair(0), pair(2));
    }
  }

  void write(Part& part) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = major + 8 * half;
      const float total = lane_sum<4>(totals[half]);
      if (minor == 0) part.peaks[row] = peaks[half], part.totals[row] = total;
#pragma unroll
      for (int i = 0; i < DIM / 8; ++i)
#pragma unroll
        for (int j = 0; j < 2; ++j) part.sums[row][i / 8 * 64 + (2 * minor + j) * 8 + i % 8] = sums[i][2 * half + j];
    }
  }
};

// A warp merges one row of all parts.
inline void merge(const Part* parts, int row, float scale, T* out) {
  constexpr int WIDTH = DIM / 32;
  const int lane = lane_index();
  float peak = -INFINITY, total = 0.f;
  for (int i = lane; i < PARTS; i += 32) peak = fmaxf(peak, part_of(parts, i).peaks[row]);
  peak = lane_max(peak);

  Floats<WIDTH> sums = {};
#pragma unroll 8
  for (int i = 0; i < PARTS; ++i) {
    const Part& part = part_of(parts, i);
    const float share = weight(part.peaks[row], peak, scale);
    total += share * part.totals[row];
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) sums[j] += share * part.sums[row][lane + 32 * j];
  }
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) out[lane + 32 * j] = from_float<T>(total == 0.f ? 0.f : sums[j] / total);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) __cluster_dims__(SPLITS, 1, 1)
attention_decode(View q, View k, View v, const u8* query_mask, const u8* key_mask, T* out,
                 int keys, int key_heads, int group, float scale) {
  extern __shared__ Part parts[];
  const int cluster = blockIdx.x / SPLITS, per_head = ceil_div(group, ROWS);
  const int batch = cluster / per_head / key_heads, key_head = cluster / per_head % key_heads;
  const int first_row = cluster % per_head * ROWS, rows = min(group - first_row, ROWS);
  const int head = key_head * group + first_row;
  const int warp = threadIdx.x / 32, turn = warp * SPLITS + blockIdx.x % SPLITS;
  const int chunks = query_mask && !query_mask[batch] ? 0 : ceil_div(keys, CHUNK);
  if (key_mask) key_mask += i64(batch) * keys;
  scale *= LOG2_E;

  Softmax softmax(q.at(batch, 0, head), q.head_stride, rows);
  // Each lane reads the mask of one of the warp's next chunks, so that padding costs no wait.
  for (int first = turn; first < chunks; first += 32 * PARTS) {
    const u32 bits = real_keys(key_mask, first + lane_index() * PARTS, keys);
    for (u32 live = __ballot_sync(ALL_LANES, bits); live; live &= live - 1) {
      const int lane = __ffs(live) - 1, key = (first + lane * PARTS) * CHUNK;
      softmax.take_chunk(k.at(batch, key, key_head), k.row_stride, v.at(batch, key, key_head), v.row_stride,
                         __shfl_sync(ALL_LANES, bits, lane), scale);
    }
  }
  softmax.write(parts[warp]);

  if (SPLITS == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  for (int row = turn; row < rows; row += PARTS)
    merge(parts, row, scale, out + (i64(batch) * key_heads * group + head + row) * DIM);
  // A block's shared memory must outlast the others' reads.
  if (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
