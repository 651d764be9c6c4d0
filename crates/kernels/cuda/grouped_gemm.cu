// Hopper's grouped GEMM. A block stays resident and works through tiles of 128 x 256: one warpgroup loads, and two
// multiply 64 rows each. Operands come by bulk tensor copies, except the gathered one, whose rows the loading
// warpgroup fetches straight from the tokens. Defines: T, FORM, B_MAJOR, GATHER, TOP_K, BIAS,
// SHARED_BYTES, and those of swiglu.cuh.
#include "gemm_epilogue.cuh"

constexpr Major A_MAJOR = FORM == WEIGHTS ? MN_MAJOR : K_MAJOR;
constexpr int STAGES = 4;
constexpr int MULTIPLYING_WARPS = 8;
static_assert(GATHER != SIDE_B || FORM == WEIGHTS, "elsewhere b is the experts' weights");

struct Shared {
  struct { u8 a[A_BOXES][BOX_BYTES], b[B_BOXES][BOX_BYTES]; } stages[STAGES];
  u8 patches[MULTIPLYING_WARPS][PATCH_BYTES];
  Barrier full[STAGES], empty[STAGES];
  Tile tiles[STAGES];  // a tile's description travels with its first stage
  int tickets[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A loading thread's part of the gathered operand: 16 bytes of every 16th row.
class Gather {
  static constexpr int COUNT = (FORM == WEIGHTS ? BOX : TILE_M) / 16;
  static constexpr int PANELS = FORM != WEIGHTS ? 1 : GATHER == SIDE_A ? A_BOXES : B_BOXES;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  int slots[COUNT];
  u32 starts[COUNT];  // of the tokens' rows, in 16-byte chunks

 public:
  // Rows are looked up a step before they are copied, so that the copies never wait for their addresses.
  void look_up(const Problem& p, const Tile& tile, int step) {
    if (GATHER == NEITHER) return;
    const int first = FORM == WEIGHTS ? tile.k + step * BOX : tile.m, end = FORM == WEIGHTS ? p.rows : tile.m_end;
    const int* from = p.row_slots + first + row;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) slots[i] = first + i / 4 * BOX < end ? __ldg(from + 16 * i) : -1;
  }

  void advance(const Problem& p) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      starts[i] = within(slots[i], p.tokens * TOP_K) ? u32(slots[i]) / TOP_K * (u32(width(p)) / 8) : NOWHERE;
  }

  void copy(const Problem& p, u32 to, int first_column) const {
    const int column = first_column + chunk * 8;
    const uint4* base = reinterpret_cast<const uint4*>(p.gathered + column);
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel)
        copy_16(to + panel * BOX_BYTES + i * 16 * ROW_BYTES + swizzled(row, chunk), base + starts[i] + panel * 8,
                starts[i] != NOWHERE && column + panel * BOX < width(p));
  }

 private:
  static constexpr u32 NOWHERE = ~0u;
  static int width(const Problem& p) { return FORM != WEIGHTS ? p.k : GATHER == SIDE_A ? p.m : p.n; }
};

template <Major MAJOR> void load_operand(u8* to, const TensorMap& map, Barrier& full, int mn, int k, int expert) {
  load_box(shared_address(to), map, full, MAJOR == K_MAJOR ? k : mn, MAJOR == K_MAJOR ? mn : k, expert);
}

// A step's loads must be issued in well under the 1,024 cycles that it takes to multiply, so each warp takes a box.
inline void produce(Shared& shared, const TensorMap& a, const TensorMap& b, const Problem& p) {
  constexpr int BULK_BYTES = ((GATHER == SIDE_A ? 0 : A_BOXES) + (GATHER == SIDE_B ? 0 : B_BOXES)) * BOX_BYTES;
  const int box = uniform(threadIdx.x / 32);
  const bool leader = threadIdx.x == WARPGROUP - 1;
  const int b_offset = FORM == SWIGLU && !INTERLEAVED ? box / 2 * p.n + box % 2 * BOX : box * BOX;
  Schedule schedule(p);
  Ring<STAGES> ring;
  Gather gather;
  Tile tile = schedule.find(blockIdx.x), next;
  gather.look_up(p, tile, 0);

  for (int turn = 0, ticket; tile.steps; turn ^= 1, tile = next) {
    if (FORM != WEIGHTS) gather.advance(p);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ring.advance()) {
      if (FORM == WEIGHTS) gather.advance(p);
      // Tiles differ in cost, so they go to whichever block is nearly free.
      if (leader && step == max(tile.steps - 3, 0)) ticket = take_ticket(p.tickets);
      if (step + 1 == tile.steps) {
        if (leader) shared.tickets[turn] = ticket;
        sync_named<WARPGROUP>(1);
        next = schedule.find(gridDim.x + shared.tickets[turn]);
        gather.look_up(p, next, 0);
      } else if (FORM == WEIGHTS) {
        gather.look_up(p, tile, step + 1);
      }

      auto& stage = shared.stages[ring.stage()];
      Barrier& full = shared.full[ring.stage()];
      const int k = tile.k + step * BOX, n = FORM == SWIGLU ? first_piece(tile.n) : tile.n;
      shared.empty[ring.stage()].wait(!ring.parity());
      if (GATHER != SIDE_B && elect())
        load_operand<B_MAJOR>(stage.b[box], b, full, n + b_offset, k, FORM == WEIGHTS ? 0 : tile.expert);
      if (GATHER != SIDE_A && box < A_BOXES && elect())
        load_operand<A_MAJOR>(stage.a[box], a, full, tile.m + box * BOX, k, 0);
      if (GATHER == SIDE_A) gather.copy(p, shared_address(stage.a), FORM == WEIGHTS ? tile.m : k);
      if (GATHER == SIDE_B) gather.copy(p, shared_address(stage.b), tile.n);
      if (GATHER != NEITHER) full.arrive_after_copies();
      if (leader) {
        if (step == 0) shared.tiles[ring.stage()] = tile;
        full.arrive_expecting(BULK_BYTES);
      }
    }
  }

  shared.empty[ring.stage()].wait(!ring.parity());
  if (leader) {
    shared.tiles[ring.stage()].steps = 0;
    shared.full[ring.stage()].arrive();
  }
  if (GATHER == NEITHER) return;
  wait_for_copies();
  shared.full[ring.stage()].arrive();
}

inline void consume(Shared& shared, const Problem& p) {
  const int warp = uniform(threadIdx.x / 32) - 4, half = warp / 4;
  Epilogue epilogue(p, shared_address(shared.patches[warp]));
  Ring<STAGES> ring;
  float sums[128];

  const auto release = [&](int stage) {
    if (lane_index() == 0) shared.empty[stage].arrive();
  };

  for (;;) {
    shared.full[ring.stage()].wait(ring.parity());
    const Tile tile = shared.tiles[ring.stage()];
    const int steps = uniform(tile.steps);
    if (steps == 0) break;

    // With nothing in this half of the tile, leave the tensor cores to the other warpgroup.
    if (uniform(tile.m + half * BOX >= tile.m_end)) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        shared.full[ring.stage()].wait(ring.parity());
        __syncwarp();
        release(ring.stage());
      }
      continue;
    }

    const int pace = max(steps / Epilogue::PIECES, 1);
    int until_piece = 1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      shared.full[ring.stage()].wait(ring.parity());
      if (GATHER != NEITHER) publish_shared();
      const Operand<A_MAJOR> a(shared_address(shared.stages[ring.stage()].a[half]), BOX_BYTES);
      const Operand<B_MAJOR> b(shared_address(shared.stages[ring.stage()].b), BOX_BYTES);
      wgmma_begin();
      wgmma(sums, a, b, 0, step > 0);
      wgmma_commit();
      // Issuing blocks until the tensor cores have room, so the last stage is freed before the rest is issued.
      wgmma_wait<1>();
      if (step > 0) release(ring.previous_stage());
#pragma unroll
      for (int i = 1; i < BOX / 16; ++i) wgmma(sums, a, b, i, true);
      wgmma_commit();
      if (--until_piece == 0) {
        epilogue.step();
        until_piece = pace;
      }
    }
    wgmma_wait<0>();
    pin(sums);
    release(ring.previous_stage());
    epilogue.take(sums, tile, tile.m + warp * 16);
  }
  epilogue.finish();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
grouped_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
             const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(GATHER == NEITHER ? 1 : 1 + WARPGROUP);
    shared.empty[threadIdx.x].init(MULTIPLYING_WARPS);
  }
  __syncthreads();

  if (uniform(threadIdx.x / WARPGROUP) == 0) {
    shrink_registers<56>();
    produce(shared, a, b, p);
  } else {
    grow_registers<224>();
    consume(shared, p);
  }
}
