// Hopper's grouped GEMM on panels of E4M3. A block stays resident and works through tiles of 128 x 256: one warp loads,
// and two warpgroups multiply 64 rows each. The tensor cores keep few bits of an FP8 sum, so each panel's product is
// scaled and added in fp32, by one warpgroup while the other multiplies.
// Defines: T, FORM (ROWS or WEIGHTS), WIDE (for a result in f32), BIAS, COLUMN_SCALES, SHARED_BYTES.
#include "gemm_schedule.cuh"
#include "panels.cuh"

constexpr int MULTIPLYING_WARPS = 8;
constexpr int HALF_N = TILE_N / 2;  // registers have room for the sums, and for a product half as wide
constexpr int PATCH_BYTES = 16 * ROW_BYTES;  // a warp's results leave through patches of 16 x 64
// Four stages are a tenth faster than three, but leave no room for a scale for each column.
constexpr int STAGES = COLUMN_SCALES ? 3 : 4, PATCHES = COLUMN_SCALES ? 4 : 2;
constexpr int NO_PANEL = -1;  // an empty expert's, which reads as zeros
// Without COLUMN_SCALES, each half of a tile has one scale in b, so only the smallest piece that can be copied is.
constexpr int HALF_SCALES = COLUMN_SCALES ? HALF_N : 4;

struct Shared {
  struct { u8 a[TILE_M * PANEL], b[TILE_N * PANEL]; } stages[STAGES];
  u8 patches[MULTIPLYING_WARPS][PATCHES][PATCH_BYTES];
  struct alignas(16) { float a[TILE_M], b[2][HALF_SCALES]; } scales[STAGES];
  Barrier full[STAGES], empty[STAGES];
  Tile tiles[STAGES];  // a tile's description travels with its first stage
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Operands {
  TensorMap a, b, out;
  const float *a_scales, *b_scales;
};

// The schedule's tile with steps of a panel, where `k` is b's first.
inline Tile in_panels(Tile tile, const Problem& p) {
  tile.steps = ceil_div(tile.steps, PANEL / BOX);
  if (FORM == ROWS) tile.k = tile.expert * tile.steps;
  else tile.k = tile.k == p.rows ? NO_PANEL : first_panel(tile.expert, tile.k);
  return tile;
}

inline void load_stage(Shared& shared, int stage, const Operands& operands, const Problem& p, Tile tile, int step) {
  Barrier& full = shared.full[stage];
  const int b_panel = tile.k + step, a_panel = FORM == WEIGHTS ? b_panel : step;
  const int a_lines = FORM == WEIGHTS ? p.m : p.rows;
  load_box(shared_address(shared.stages[stage].a), operands.a, full, 0, tile.m, a_panel);
  load_box(shared_address(shared.stages[stage].b), operands.b, full, 0, tile.n, b_panel);
  if (FORM == WEIGHTS && tile.k == NO_PANEL) {
    shared.scales[stage] = {};
    return full.arrive_expecting(sizeof(shared.stages[0]));
  }
  // Scales past the last line stay as they were, and reach only results that are not stored.
  int bytes = 4 * min(TILE_M, a_lines - tile.m);
  load_bytes(shared_address(shared.scales[stage].a), operands.a_scales + i64(a_panel) * a_lines + tile.m, bytes, full);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int line = tile.n + half * HALF_N, more = 4 * min(HALF_SCALES, p.n - line);
    if (more <= 0) break;
    load_bytes(shared_address(shared.scales[stage].b[half]), operands.b_scales + i64(b_panel) * p.n + line, more, full);
    bytes += more;
  }
  full.arrive_expecting(bytes + sizeof(shared.stages[0]));
}

inline void produce(Shared& shared, const Operands& operands, const Problem& p) {
  Schedule schedule(p);
  Ring<STAGES> ring;
  for (Tile tile = in_panels(schedule.find(blockIdx.x), p); tile.steps;) {
    int ticket = 0;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      // Tiles differ in cost, so they go to whichever block is nearly free.
      if (lane_index() == 0 && step == max(tile.steps - 2, 0)) ticket = take_ticket(p.tickets);
      shared.empty[ring.stage()].wait(!ring.parity());
      if (elect()) {
        if (step == 0) shared.tiles[ring.stage()] = tile;
        load_stage(shared, ring.stage(), operands, p, tile, step);
      }
      __syncwarp();
    }
    tile = in_panels(schedule.find(gridDim.x + uniform(ticket)), p);
  }
  shared.empty[ring.stage()].wait(!ring.parity());
  if (elect()) {
    shared.tiles[ring.stage()].steps = 0;
    shared.full[ring.stage()].arrive();
  }
}

// Where a warp's 16 x 256 sums belong.
struct Place {
  int expert, row, column;

  void store(const float (&sums)[64], int half, u32 patches, const Operands& operands, const Problem& p) const {
    if (WIDE) return store_wide(sums, column + half * HALF_N, p);
    const int lane = lane_index();
    const auto patch = [&](int box) { return patches + (2 * half + box) % PATCHES * PATCH_BYTES; };
    const int first = column + half * HALF_N;
    wait_for_stores<PATCHES - 2>();
#pragma unroll
    for (int box = 0; box < 2; ++box) {
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = sums + 32 * box + 4 * chunk + 2 * i;
          const float2 bias = bias_at(first + box * BOX + 8 * (chunk + i / 2) + lane % 4 * 2, p);
          words[i] = BIAS ? pack<T>(pair[0] + bias.x, pair[1] + bias.y) : pack<T>(pair[0], pair[1]);
        }
        store_matrices(patch(box) + swizzled(lane % 16, chunk + lane / 16), words[0], words[1], words[2], words[3]);
      }
    }
    publish_shared();
    __syncwarp();
    if (elect()) {
#pragma unroll
      for (int box = 0; box < 2; ++box)
        store_box(operands.out, patch(box), first + box * BOX, row, FORM == WEIGHTS ? expert : 0);
    }
  }

 private:
  float2 bias_at(int at, const Problem& p) const {
    return unpack<T>(BIAS && at < p.n ? __ldg(reinterpret_cast<const u32*>(p.bias + i64(expert) * p.n + at)) : 0);
  }

  void store_wide(const float (&sums)[64], int first, const Problem& p) const {
    const int lane = lane_index();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (row + 8 * lower >= p.m) break;
      const i64 line = i64(expert) * p.m + row + 8 * lower + lane / 4;
      float2* to = reinterpret_cast<float2*>(p.out) + (line * p.n + first) / 2 + lane % 4;
#pragma unroll
      for (int j = 0; j < 16; ++j)
        if (first + 8 * j < p.n) __stcs(to + 4 * j, float2{sums[4 * j + 2 * lower], sums[4 * j + 2 * lower + 1]});
    }
  }
};

class Consumer {
  Shared& shared;
  const Operands& operands;
  const Problem& p;
  const int warp = uniform(threadIdx.x / 32) - 4, group = warp / 4, lane = lane_index();
  Ring<STAGES> ring;
  float sums[2][64], product[64];
  Place place = {-1};  // of the last tile, which is stored under the next one's first products

 public:
  Consumer(Shared& shared, const Operands& operands, const Problem& p) : shared(shared), operands(operands), p(p) {}

  void run() {
    for (;;) {
      await_stage();
      const Tile tile = shared.tiles[ring.stage()];
      const int steps = uniform(tile.steps);
      if (steps == 0) break;

      // With nothing in these rows of the tile, leave the tensor cores to the other warpgroup.
      if (uniform(tile.m + group * BOX >= tile.m_end)) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, ring.advance()) {
          await_stage();
          release_stage();
        }
        continue;
      }

      const Place next = {uniform(tile.expert), uniform(tile.m) + warp * 16, uniform(tile.n)};
      multiply_stage<true>();
      place = next;
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        await_stage();
        multiply_stage<false>();
      }
    }
    store(0);
    store(1);
    wait_for_stores<0>();
  }

 private:
  void await_stage() { shared.full[ring.stage()].wait(ring.parity()); }
  void release_stage() { shared.empty[ring.stage()].arrive_as_warp(); }

  void store(int half) {
    if (place.expert >= 0) place.store(sums[half], half, shared_address(shared.patches[warp]), operands, p);
  }

  // A tile's first step is compiled apart: clearing the sums in a branch would cost a copy of them at every step.
  template <bool FIRST> void multiply_stage() {
    const auto& stage = shared.stages[ring.stage()];
    const auto& scales = shared.scales[ring.stage()];
    const Operand<K_MAJOR> a(shared_address(stage.a + group * BOX_BYTES), BOX_BYTES);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Operand<K_MAJOR> b(shared_address(stage.b + half * HALF_N * PANEL), BOX_BYTES);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < PANEL / 32; ++i) wgmma_fp8(product, a, b, i, i > 0);
      wgmma_commit();
      if (FIRST) store(half);

      const float block_scale = COLUMN_SCALES ? 1.f : scales.b[half][0];
      const float upper = scales.a[warp * 16 + lane / 4] * block_scale;
      const float lower = scales.a[warp * 16 + lane / 4 + 8] * block_scale;
      const float2* column_scales = reinterpret_cast<const float2*>(scales.b[half]) + lane % 4;
      constexpr int EARLY = 8;  // as many as registers have room for
      float2 early[EARLY];
#pragma unroll
      for (int j = 0; j < EARLY; ++j) early[j] = COLUMN_SCALES ? column_scales[4 * j] : float2{};
      wgmma_wait<0>();
      pin(product);
      if (!COLUMN_SCALES && half == 1) release_stage();
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const float2 columns = !COLUMN_SCALES ? float2{1.f, 1.f} : j < EARLY ? early[j] : column_scales[4 * j];
#pragma unroll
        for (int i = 4 * j; i < 4 * j + 4; ++i) {
          const float partly = product[i] * (i % 2 ? columns.y : columns.x), row_scale = i % 4 < 2 ? upper : lower;
          sums[half][i] = FIRST ? partly * row_scale : fmaf(partly, row_scale, sums[half][i]);
        }
      }
      pin(sums[half]);
      if (COLUMN_SCALES && half == 1) release_stage();
    }
    ring.advance();
  }
};

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
grouped_gemm_fp8(const __grid_constant__ Operands operands, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(MULTIPLYING_WARPS);
  }
  __syncthreads();

  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<40>();
    if (uniform(threadIdx.x / 32) == 0) produce(shared, operands, p);
  } else {
    grow_registers<232>();
    Consumer(shared, operands, p).run();
  }
}
