// The grouped GEMM's epilogue, which runs under the next tile's multiplications.
//
// A warp rounds its 16 x 256 sums to T, puts the upper 8 rows in its own patch of shared memory and holds the lower
// 8 in registers. That frees the accumulators at once. Then, at even intervals among the next tile's steps, it
// reads a piece back row-wise, applies the activation and stores it. No warp ever waits for another.
#pragma once
#include "gemm_schedule.cuh"
#include "swiglu.cuh"

constexpr int PATCH_ROW_BYTES = 512;
constexpr int PATCH_BYTES = 8 * PATCH_ROW_BYTES;

class Epilogue {
  static constexpr int PIECE_ROWS = FORM == SWIGLU_BACKWARD ? 1 : FORM == SWIGLU ? 2 : 4;
  const Problem& p;
  const u32 patch;
  const int lane = lane_index();
  u32 held[32];
  int done = 16;  // rows stored so far
  int first_row, column;
  i64 offset;               // of this lane's next elements, in a matrix n wide
  float row_weight;         // lane r holds row r's
  Vector<T, 8> ahead[2];    // forward: this lane's biases. Backward: the next row's preactivations

 public:
  static constexpr int PIECES = 16 / PIECE_ROWS;

  Epilogue(const Problem& p, u32 patch) : p(p), patch(patch) {}

  void take(const float (&sums)[128], const Tile& tile, int row) {
    finish();
#pragma unroll
    for (int j = 0; j < 32; ++j) held[j] = pack<T>(sums[4 * j], sums[4 * j + 1]);
    spill();
#pragma unroll
    for (int j = 0; j < 32; ++j) held[j] = pack<T>(sums[4 * j + 2], sums[4 * j + 3]);
    done = 0;
    first_row = row;
    column = tile.n + lane * 8 % TILE_N;
    offset = ((FORM == WEIGHTS ? i64(tile.expert) * p.m : 0) + row + lane * 8 / TILE_N) * p.n + column;

    if (FORM == SWIGLU || FORM == SWIGLU_BACKWARD) row_weight = __ldg(p.row_weights + row + lane % 16);
    if (BIAS && column < p.n) {
      const T* bias = p.bias + i64(tile.expert) * 2 * p.n + first_piece(column);
      ahead[0] = load<8>(bias);
      ahead[1] = load<8>(bias + distance());
    }
    if (FORM == SWIGLU_BACKWARD) {
      fetch(offset);
      // Two lanes share each of the 16 rows.
      const T* from = p.preactivation + i64(row + lane / 2) * 2 * p.n + lane % 2 * piece_distance<64>(p.n);
#pragma unroll
      for (int line = 0; line < TILE_N; line += 64)
        if (tile.n + line + (INTERLEAVED ? lane % 2 * 32 : 0) < p.n) prefetch(from + first_piece(tile.n + line));
    }
  }

  void step() {
    if (done == 16) return;
    if (FORM == SWIGLU) activate_piece();
    else if (FORM == SWIGLU_BACKWARD) differentiate_piece();
    else store_piece();
    done += PIECE_ROWS;
    offset += i64(PIECE_ROWS) * p.n;
    if (done % 8 != 0) return;
    if (FORM == SWIGLU_BACKWARD) store_shares();
    if (done == 8) spill();
  }

  void finish() {
#pragma unroll 1
    while (done < 16) step();
  }

 private:
  u32 place(u32 row, int chunk) const { return patch + swizzled(row % 8, chunk, PATCH_ROW_BYTES); }

  // Where the preactivation has the first piece for the activations at `offset`, and how much later the second.
  i64 first_at(i64 offset) const { return INTERLEAVED ? 2 * offset : 2 * offset - column; }
  int distance() const { return piece_distance<8>(p.n); }

  static Vector<T, 8> biased(Vector<T, 8> values, Vector<T, 8> bias) {
    if (!BIAS) return values;
    Floats<8> sums = values.widen();
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += bias.widen()[i];
    return Vector<T, 8>::narrow(sums);
  }

  void spill() {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 32; j += 4)
      store_matrices(place(lane, j + lane / 8), held[j], held[j + 1], held[j + 2], held[j + 3]);
    __syncwarp();
  }

  void store_piece() {
    Vector<T, 8> values[PIECE_ROWS];
#pragma unroll
    for (int i = 0; i < PIECE_ROWS; ++i) values[i] = load_shared(place(done + i, lane));
    if (column >= p.n || (FORM == WEIGHTS && first_row + done >= p.m)) return;
#pragma unroll
    for (int i = 0; i < PIECE_ROWS; ++i) store_streaming(p.out + offset + i64(i) * p.n, values[i]);
  }

  void activate_piece() {
    const int row = done + lane / 16;
    const int chunk = first_piece(lane % 16);
    const auto first = biased(load_shared(place(row, chunk)), ahead[0]);
    const auto second = biased(load_shared(place(row, chunk + piece_distance<1>(16))), ahead[1]);
    const float weight = __shfl_sync(ALL_LANES, row_weight, row);
    if (column >= p.n) return;
    store_streaming(p.out + first_at(offset), first);
    store_streaming(p.out + first_at(offset) + distance(), second);
    store_streaming(p.activation + offset, Vector<T, 8>::narrow(activate(first.widen(), second.widen(), weight)));
  }

  void fetch(i64 offset) {
    if (column >= p.n) return;
    ahead[0] = load_streaming(p.preactivation + first_at(offset));
    ahead[1] = load_streaming(p.preactivation + first_at(offset) + distance());
  }

  void differentiate_piece() {
    const float weight = __shfl_sync(ALL_LANES, row_weight, done);
    const SwigluGradients<8> grads(load_shared(place(done, lane)).widen(), ahead[0].widen(), ahead[1].widen(), weight);
    if (done < 15) fetch(offset + p.n);
    // The lane's share of the weight's gradient takes the place of what it just read.
    store_shared(place(done, lane), column < p.n ? grads.weight : 0.f);
    if (column >= p.n) return;
    store_streaming(p.out + first_at(offset), Vector<T, 8>::narrow(grads.first));
    store_streaming(p.out + first_at(offset) + distance(), Vector<T, 8>::narrow(grads.second));
    store_streaming(p.activation + offset, Vector<T, 8>::narrow(grads.output));
  }

  // Sums the shares of the last 8 rows, four lanes to a row.
  void store_shares() {
    __syncwarp();
    float share = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) share += load_shared_float(place(lane / 4, lane % 4 * 8 + i));
    share = lane_sum<4>(share);
    const i64 row = first_row + done - 8 + lane / 4;
    if (lane % 4 == 0) p.grad_weights[row * ceil_div(p.n, TILE_N) + column / TILE_N] = share;
  }
};
