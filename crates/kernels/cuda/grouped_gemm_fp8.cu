// Hopper's grouped GEMM on panels of E4M3. A block stays resident and works through tiles of 128 x 256: one warp loads,
// and two warpgroups multiply 64 rows each. The tensor cores keep few bits of an FP8 sum, so each panel's product is
// scaled and added in fp32, by one warpgroup while the other multiplies.
//
// With QUANTIZE, the same blocks also make b's panels, from a stack of weights in T: see `Jobs`.
// With GATHER, two more warps fetch a's rows from the quantised tokens: see `Gather`.
// Defines: T, FORM (ROWS, SWIGLU or WEIGHTS), WIDE (for a result in f32), BIAS, COLUMN_SCALES, QUANTIZE, GATHER, TOP_K,
// SHARED_BYTES, and those of swiglu.cuh.
#include "gemm_schedule.cuh"
#include "panel_tiles.cuh"
#include "swiglu.cuh"

constexpr int MULTIPLYING_WARPS = 8;
constexpr int GATHERING_THREADS = GATHER ? 64 : 0;
constexpr int HALF_N = 128;  // registers have room for the sums, and for a product half as wide
constexpr int HALF_BYTES = HALF_N * PANEL;
constexpr int PATCH_BYTES = 16 * ROW_BYTES;  // a warp's results leave through patches of 16 x 64
// Four stages are a tenth faster than three, but leave no room for a scale for each column.
constexpr int STAGES = COLUMN_SCALES ? 3 : 4, PATCHES = COLUMN_SCALES ? 4 : 2;
constexpr int NO_PANEL = -1;  // an empty expert's, which reads as zeros
// Without COLUMN_SCALES, each half of a tile has one scale in b, so only the smallest piece that can be copied is.
constexpr int HALF_SCALES = COLUMN_SCALES ? HALF_N : 4;

struct Shared {
  struct { u8 a[TILE_M * PANEL], b[2 * HALF_BYTES]; } stages[STAGES];
  u8 patches[MULTIPLYING_WARPS][PATCHES][PATCH_BYTES];
  struct alignas(16) { float a[TILE_M], b[2][HALF_SCALES]; } scales[STAGES];
  float4 largest[2];  // of each warp's part of a block of weights
  Barrier full[STAGES], empty[STAGES];
  Tile tiles[STAGES];  // a tile's description travels with its first stage
  Tile announced[2];   // to the gathering warps, in turn
  Barrier job_done, job_taken;  // see `count_jobs`
  int job_expert;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(!QUANTIZE || sizeof(Shared::patches) == 2 * PANEL * PANEL, "a warpgroup's patches hold a job's block");
static_assert(!GATHER || FORM != WEIGHTS, "a sum over rows needs them transposed");
static_assert(FORM != SWIGLU || !INTERLEAVED, "a tile has the gates in one half, and their ups in the other");

struct Operands {
  TensorMap a, b, out, activation, stack, columns;
  const float *a_scales, *b_scales;
  float* activation_scales;
  WeightPanels weights;
  bool multiplies_columns;  // whether b is `weights.by_columns`
};

// A job quantises a few blocks of 128 x 128 of one expert's weights, a step for each. It travels as a tile, whose `k`
// is its first block. Jobs are numbered among the tiles, so that some multiprocessors multiply while others wait for
// memory. Each has a lower number than the tiles that need it, and waits for nothing, so there is no deadlock.
class Jobs {
  const int blocks;  // of an expert

 public:
  static constexpr int BLOCKS = 4;
  static constexpr u32 AHEAD = 120;  // by this many jobs. With far fewer, tiles wait for theirs

  explicit Jobs(const WeightPanels& weights) : blocks(QUANTIZE ? weights.down() * weights.across() : 0) {}

  static bool includes(const Tile& tile) { return QUANTIZE && tile.m_end < 0; }
  // Counts the expert's jobs that are done.
  static int* counter(const Problem& p, int expert) { return p.tickets + 1 + expert; }
  u32 per_expert() const { return ceil_div(blocks, BLOCKS); }

  Tile find(u32 number) const {
    const int first = number % per_expert() * BLOCKS;
    return {int(number / per_expert()), 0, -1, 0, first, min(BLOCKS, blocks - first)};
  }
};

// Counting a job takes a fence, which waits for the job's stores. A spare warp does that, while the others go on.
inline void count_jobs(Shared& shared, const Problem& p) {
  for (int parity = 0;; parity ^= 1) {
    shared.job_done.wait(parity);
    const int expert = uniform(shared.job_expert);
    if (expert < 0) return;
    shared.job_taken.arrive_as_warp();
    if (lane_index() == 0) count_done(Jobs::counter(p, expert));
  }
}

// The lines of b, or the columns of the result, and where a tile's halves have theirs.
inline int result_width(const Problem& p) { return FORM == SWIGLU ? 2 * p.n : p.n; }
inline int half_start(const Problem& p, int n, int half) { return n + half * (FORM == SWIGLU ? p.n : HALF_N); }

// The producer announces each tile at this barrier.
inline void sync_loaders() { sync_named<32 + GATHERING_THREADS>(2); }

// A warp that copies one warpgroup's 64 rows of a. Each lane takes 16 bytes of every fourth row.
class Gather {
  static constexpr int COUNT = BOX / 4;
  static constexpr u32 NOWHERE = ~0u;
  Shared& shared;
  const Problem& p;
  const int group, row = lane_index() / 8, chunk = lane_index() % 8;
  Ring<STAGES> ring;
  u32 starts[COUNT];  // of the tokens' rows, in 16-byte chunks

 public:
  Gather(Shared& shared, const Problem& p, int group) : shared(shared), p(p), group(group) {}

  // Every stage counts this warp's arrival, even a job's and the last one, which ends the work.
  void run() {
    for (int turn = 0;; turn ^= 1) {
      sync_loaders();
      const Tile& tile = shared.announced[turn];
      const int steps = uniform(tile.steps), first = tile.m + group * BOX;
      const bool has_rows = uniform(first < tile.m_end);
      if (has_rows) look_up(first);
#pragma unroll 1
      for (int step = 0; step < max(steps, 1); ++step, ring.advance()) {
        shared.empty[ring.stage()].wait(!ring.parity());
        if (has_rows) copy(step);
        shared.full[ring.stage()].arrive_after_copies();
      }
      if (steps == 0) return wait_for_copies();
    }
  }

 private:
  void look_up(int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = __ldg(p.row_slots + first + 32 * half + lane_index());
      const u32 start = within(slot, p.tokens * TOP_K) ? u32(slot) / TOP_K * (u32(p.k) / 16) : NOWHERE;
#pragma unroll
      for (int i = 0; i < COUNT / 2; ++i) starts[COUNT / 2 * half + i] = __shfl_sync(ALL_LANES, start, 4 * i + row);
    }
  }

  void copy(int step) const {
    const u32 to = shared_address(shared.stages[ring.stage()].a) + group * BOX_BYTES;
    const uint4* from = reinterpret_cast<const uint4*>(p.gathered) + step * (PANEL / 16) + chunk;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      copy_16(to + i / 2 * 8 * ROW_BYTES + swizzled(i % 2 * 4 + row, chunk), from + starts[i], starts[i] != NOWHERE);
  }
};

class Producer {
  Shared& shared;
  const Operands& operands;
  const Problem& p;
  const Jobs jobs{operands.weights};
  Schedule schedule{p, jobs.per_expert()};
  Ring<STAGES> ring;
  int turn = 0;

 public:
  Producer(Shared& shared, const Operands& operands, const Problem& p) : shared(shared), operands(operands), p(p) {}

  void run() {
    // A block that has not started must not own a job that others wait for.
    for (Tile tile = find(QUANTIZE ? uniform(draw()) : blockIdx.x); tile.steps;) {
      announce(tile);
      if (QUANTIZE && !Jobs::includes(tile)) await_turn(Jobs::counter(p, tile.expert), jobs.per_expert());
      int ticket = 0;
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, ring.advance()) {
        // Tiles differ in cost, so they go to whichever block is nearly free.
        if (step == max(tile.steps - 2, 0)) ticket = draw();
        shared.empty[ring.stage()].wait(!ring.parity());
        if (elect()) {
          if (step == 0) shared.tiles[ring.stage()] = tile;
          if (Jobs::includes(tile)) load_weights(tile.expert, tile.k + step);
          else load_panels(tile, step);
        }
        __syncwarp();
      }
      tile = find((QUANTIZE ? 0 : gridDim.x) + uniform(ticket));
    }
    announce({});
    shared.empty[ring.stage()].wait(!ring.parity());
    if (elect()) {
      shared.tiles[ring.stage()].steps = 0;
      shared.full[ring.stage()].arrive();
    }
  }

 private:
  void announce(const Tile& tile) {
    if (!GATHER) return;
    if (elect()) shared.announced[turn] = tile;
    __syncwarp();
    sync_loaders();
    turn ^= 1;
  }

  int draw() const { return lane_index() == 0 ? take_ticket(p.tickets) : 0; }

  Tile find(u32 number) { return QUANTIZE ? find_among_jobs(number) : in_panels(schedule.find(number)); }

  // The first AHEAD numbers are jobs, and so is each prelude, until there are no more.
  Tile find_among_jobs(u32 number) {
    for (;; number = uniform(draw())) {
      if (number >= Jobs::AHEAD) {
        const Tile tile = schedule.find(number - Jobs::AHEAD);
        if (tile.steps != PRELUDE) return in_panels(tile);
        number = Jobs::AHEAD + tile.expert * jobs.per_expert() + tile.k;
      }
      if (number < p.experts * jobs.per_expert()) return jobs.find(number);
    }
  }

  // The schedule's tile with steps of a panel, where `k` is b's first.
  Tile in_panels(Tile tile) const {
    tile.steps = ceil_div(tile.steps, PANEL / BOX);
    if (FORM != WEIGHTS) tile.k = tile.expert * tile.steps;
    else tile.k = tile.k == p.rows ? NO_PANEL : first_panel(tile.expert, tile.k);
    return tile;
  }

  void load_weights(int expert, u32 block) {
    Barrier& full = shared.full[ring.stage()];
    const u32 to = shared_address(shared.stages[ring.stage()].b), across = operands.weights.across();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_box_streaming(to + half * HALF_BYTES, operands.stack, full, block % across * PANEL + half * BOX,
                         block / across * PANEL, expert);
    full.arrive_expecting(2 * HALF_BYTES);
  }

  void load_panels(const Tile& tile, int step) {
    auto& stage = shared.stages[ring.stage()];
    auto& scales = shared.scales[ring.stage()];
    Barrier& full = shared.full[ring.stage()];
    const int b_panel = tile.k + step, a_panel = FORM == WEIGHTS ? b_panel : step;
    const int a_lines = FORM == WEIGHTS ? p.m : p.rows, b_lines = result_width(p);
    if (!GATHER) load_box(shared_address(stage.a), operands.a, full, 0, tile.m, a_panel);
#pragma unroll
    for (int half = 0; half < (FORM == SWIGLU ? 2 : 1); ++half) {
      const u32 to = shared_address(stage.b + half * HALF_BYTES);
      // Panels that have been read should leave L2 before those that jobs have just written.
      if (QUANTIZE) load_box_streaming(to, operands.b, full, 0, half_start(p, tile.n, half), b_panel);
      else load_box(to, operands.b, full, 0, half_start(p, tile.n, half), b_panel);
    }
    if (FORM == WEIGHTS && tile.k == NO_PANEL) {
      scales = {};
      publish_shared();  // or these zeros could land after the scales that a later step copies here
      return full.arrive_expecting(sizeof(stage));
    }
    // Scales past the last line stay as they were, and reach only results that are not stored.
    int bytes = 4 * min(TILE_M, a_lines - tile.m);
    load_bytes(shared_address(scales.a), operands.a_scales + i64(a_panel) * a_lines + tile.m, bytes, full);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int line = half_start(p, tile.n, half), more = 4 * min(HALF_SCALES, b_lines - line);
      if (more <= 0) break;
      load_bytes(shared_address(scales.b[half]), operands.b_scales + i64(b_panel) * b_lines + line, more, full);
      bytes += more;
    }
    full.arrive_expecting(bytes + (GATHER ? sizeof(stage.b) : sizeof(stage)));
  }
};

// Where a warp's 16 x 256 sums belong.
struct OutputTile {
  int expert, row, column;

  void store(const float (&sums)[64], int half, u32 patches, const Operands& operands, const Problem& p) const {
    if (WIDE) return store_wide(sums, column + half * HALF_N, p);
    const int lane = lane_index();
    const auto patch = [&](int box) { return patches + (2 * half + box) % PATCHES * PATCH_BYTES; };
    const int first = half_start(p, column, half);
    wait_for_stores<PATCHES - 2>();
#pragma unroll
    for (int box = 0; box < 2; ++box) {
#pragma unroll
      for (int chunk = 0; chunk < 8; chunk += 2) {
        u32 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = rounded(sums, 16 * box + 2 * chunk + i, first, p);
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

  // The weights of this lane's two rows.
  float2 row_weights(const Problem& p) const {
    const float* upper = p.row_weights + row + lane_index() / 4;
    return {__ldg(upper), __ldg(upper + 8)};
  }

  // Rounds as `swiglu_panels` does. Registers have no room for the activations, so they take the gates' place.
  void activate_and_store(float (&sums)[2][64], float2 weights, u32 patch, const Operands& operands,
                          const Problem& p) const {
    const int lane = lane_index();
    u32 largest[2] = {};
#pragma unroll
    for (int pair = 0; pair < 32; ++pair) {
      const float2 gates = unpack<T>(rounded(sums[0], pair, column, p));
      const float2 ups = unpack<T>(rounded(sums[1], pair, p.n + column, p));
      const Floats<2> out = activate<2>({gates.x, gates.y}, {ups.x, ups.y}, pair % 2 ? weights.y : weights.x);
      const u32 word = pack<T>(out[0], out[1]);
      largest[pair % 2] = larger<T>(largest[pair % 2], word);
      sums[0][2 * pair] = __uint_as_float(word);
    }
    wait_for_stores<0>();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float2 most = unpack<T>(largest[lower]);
      const float scale = scale_of(lane_max<4>(fmaxf(fabsf(most.x), fabsf(most.y)))), inverse = __frcp_rn(scale);
      const int line = 8 * lower + lane / 4;
      if (lane % 4 == 0) operands.activation_scales[i64(column / PANEL) * p.rows + row + line] = scale;
#pragma unroll
      for (int j = 0; j < 16; ++j) {
        const float2 values = unpack<T>(__float_as_uint(sums[0][4 * j + 2 * lower]));
        store_shared(patch + swizzled(line, j / 2) + j % 2 * 8 + lane % 4 * 2,
                     u16(pack<e4m3>(values.x * inverse, values.y * inverse)));
      }
    }
    publish_shared();
    __syncwarp();
    if (elect()) store_box(operands.activation, patch, 0, row, column / PANEL);
  }

 private:
  // One of this lane's pairs of sums with its bias, in the half that starts at column `first`.
  u32 rounded(const float (&sums)[64], int pair, int first, const Problem& p) const {
    if (!BIAS) return pack<T>(sums[2 * pair], sums[2 * pair + 1]);
    const int at = first + pair / 2 * 8 + lane_index() % 4 * 2, width = result_width(p);
    const T* from = p.bias + i64(expert) * width + at;
    const float2 bias = unpack<T>(at < width ? __ldg(reinterpret_cast<const u32*>(from)) : 0);
    return pack<T>(sums[2 * pair] + bias.x, sums[2 * pair + 1] + bias.y);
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

// A block of 128 x 128 weights, which one warpgroup quantises as `WeightPanels::store` would. A thread holds 16 x 8.
class WeightBlock {
  const int down = threadIdx.x % WARPGROUP / 16, across = threadIdx.x % 16;
  Vector<T, 8> values[2][8];

 public:
  void load(u32 stage) {
    const u32 from = stage + across / 8 * HALF_BYTES + 16 * down * ROW_BYTES;
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i / 8][i % 8] = load_shared(from + swizzled(i, across % 8));
  }

  // The rows leave from registers as they are rounded. The columns leave through the patches, in the background.
  void store(Shared& shared, const Operands& operands, int group, int expert, int x, int y) const {
    const WeightPanels& weights = operands.weights;
    const int thread = threadIdx.x % WARPGROUP, warp = uniform(thread / 32);
    const float own = warp_max(fmaxf(largest_of(values[0]), largest_of(values[1])));
    if (lane_index() == 0) reinterpret_cast<float*>(&shared.largest[group])[warp] = own;
    wait_for_stores<0>();
    sync_named<WARPGROUP>(3 + group);
    const float4 largest = shared.largest[group];
    const float scale = scale_of(fmaxf(fmaxf(largest.x, largest.y), fmaxf(largest.z, largest.w)));
    const float inverse = __frcp_rn(scale);

    const Panels rows = weights.by_rows.from(i64(expert) * weights.across() + x, y * PANEL);
    const int rows_wanted = weights.by_rows.data ? rows.lines : 0;
    if (thread < rows_wanted) rows.scales[thread] = scale;
    Vector<e4m3, 8> bytes[2][8];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      bytes[i / 8][i % 8] = quantized(values[i / 8][i % 8].widen(), inverse);
      if (16 * down + i / 8 * 8 < rows_wanted)
        ::store(rows.data + (16 * down + i) * PANEL + 8 * across, bytes[i / 8][i % 8]);
    }
    if (!weights.by_columns.data) return sync_named<WARPGROUP>(3 + group);

    const int panel = expert * weights.down() + y;
    const Panels columns = weights.by_columns.from(panel, x * PANEL);
    if (thread < columns.lines) columns.scales[thread] = scale;
    // Column 8 * across + j takes row 16 * j + across of the patches, which avoids bank conflicts.
    const u32 patches = shared_address(shared.patches[4 * group]);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint2 upper = column_of(bytes[0], j), lower = column_of(bytes[1], j);
      store_shared(patches + swizzled(16 * j + across, down), uint4{upper.x, upper.y, lower.x, lower.y});
    }
    publish_shared();
    sync_named<WARPGROUP>(3 + group);
    if (elect()) store_box(operands.columns, patches + warp * 32 * ROW_BYTES, 0, 16 * x, 2 * warp, panel);
  }
};

class Consumer {
  Shared& shared;
  const Operands& operands;
  const Problem& p;
  const int warp = uniform(threadIdx.x / 32), group = warp / 4, lane = lane_index();
  Ring<STAGES> ring;
  Ring<1> reports;
  float sums[2][64], product[64];
  OutputTile output = {-1};  // of the last tile, which is stored under the next one's first products

 public:
  Consumer(Shared& shared, const Operands& operands, const Problem& p) : shared(shared), operands(operands), p(p) {}

  void run() {
    for (;;) {
      await_stage();
      const Tile tile = shared.tiles[ring.stage()];
      const int steps = uniform(tile.steps);
      if (steps == 0 || uniform(Jobs::includes(tile))) {
        store(0);
        store(1);
        if (QUANTIZE && steps == 0) report_job(-1);
        if (!QUANTIZE || steps == 0) return wait_for_stores<0>();
        run_job(uniform(tile.expert), uniform(tile.k), steps);
        continue;
      }

      // With nothing in these rows of the tile, leave the tensor cores to the other warpgroup.
      if (uniform(tile.m + group * BOX >= tile.m_end)) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step) skip_stage();
        continue;
      }

      const OutputTile next = {uniform(tile.expert), uniform(tile.m) + warp * 16, uniform(tile.n)};
      multiply_stage<true>();
      output = next;
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        await_stage();
        multiply_stage<false>();
      }
    }
  }

 private:
  void await_stage() { shared.full[ring.stage()].wait(ring.parity()); }
  void release_stage() { shared.empty[ring.stage()].arrive_as_warp(); }

  void skip_stage() {
    await_stage();
    release_stage();
    ring.advance();
  }

  void store(int half) {
    if (output.expert < 0) return;
    const u32 patches = shared_address(shared.patches[warp]);
    const bool activates = FORM == SWIGLU && half == 0;
    const float2 weights = activates ? output.row_weights(p) : float2{};
    output.store(sums[half], half, patches, operands, p);
    if (activates) output.activate_and_store(sums, weights, patches, operands, p);
  }

  // Passes a finished job's expert to `count_jobs`, or -1 to end it.
  void report_job(int expert) {
    shared.job_taken.wait(!reports.parity());
    shared.job_expert = expert;  // by every thread: a branch here keeps the descriptors out of uniform registers
    shared.job_done.arrive_as_warp();
    reports.advance();
  }

  // The warpgroups take alternate blocks, so that one computes while the other waits for its stores.
  void run_job(int expert, u32 first, int blocks) {
    const u32 across = operands.weights.across();
#pragma unroll 1
    for (int pair = 0; pair < blocks; pair += 2) {
      const int own = pair + group;
      WeightBlock block;
      if (group == 1) skip_stage();
      if (own >= blocks) break;
      await_stage();
      block.load(shared_address(shared.stages[ring.stage()].b));
      release_stage();
      ring.advance();
      if (group == 0 && own + 1 < blocks) skip_stage();
      block.store(shared, operands, group, expert, (first + own) % across, (first + own) / across);
    }
    if (operands.multiplies_columns) finish_stores();
    report_job(expert);
    // Nothing is left to store. Clearing the sums tells the compiler so, and the job gets their registers.
    output.expert = -1;
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i / 64][i % 64] = 0.f;
  }

  // A tile's first step is compiled apart: clearing the sums in a branch would cost a copy of them at every step.
  template <bool FIRST> void multiply_stage() {
    const auto& stage = shared.stages[ring.stage()];
    const auto& scales = shared.scales[ring.stage()];
    const Operand<K_MAJOR> a(shared_address(stage.a + group * BOX_BYTES), BOX_BYTES);
    if (GATHER) publish_shared();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Operand<K_MAJOR> b(shared_address(stage.b + half * HALF_BYTES), BOX_BYTES);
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
    shared.full[threadIdx.x].init(1 + GATHERING_THREADS);
    shared.empty[threadIdx.x].init(MULTIPLYING_WARPS);
  }
  if (QUANTIZE && threadIdx.x == 0) {
    shared.job_done.init(MULTIPLYING_WARPS);
    shared.job_taken.init(1);
  }
  __syncthreads();

  if (uniform(threadIdx.x / WARPGROUP) == 2) {
    shrink_registers<40>();
    const int warp = uniform(threadIdx.x / 32) - MULTIPLYING_WARPS;
    if (warp == 0) Producer(shared, operands, p).run();
    else if (warp <= GATHERING_THREADS / 32) Gather(shared, p, warp - 1).run();
    else if (QUANTIZE && warp == 3) count_jobs(shared, p);
  } else {
    grow_registers<232>();
    Consumer(shared, operands, p).run();
  }
}
