// Hopper's asynchronous copies, and the barriers that order them. Shared memory goes by its 32-bit addresses.
#pragma once
#include "numeric.cuh"

constexpr int WARPGROUP = 128;
constexpr int ROW_BYTES = 128;  // tiles in shared memory are panels of 64 columns

struct alignas(64) TensorMap { u64 opaque[16]; };

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Where the 128-byte swizzle puts a row's `chunk`-th 16 bytes.
inline u32 swizzled(int row, int chunk, int row_bytes = ROW_BYTES) { return row * row_bytes + (chunk ^ row % 8) * 16; }

// Going through a shuffle tells the compiler that a value is the same across the warp.
inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// True in one lane of the warp. Unlike a test of the lane, it lets the compiler issue a bulk copy without a loop.
inline bool elect() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int COUNT> void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Unlike atomicAdd, which the compiler follows with a shuffle, this does not wait until the result is used.
inline int take_ticket(int* counter) {
  int ticket;
  asm volatile("atom.global.inc.u32 %0, [%1], 0x7fffffff;" : "=r"(ticket) : "l"(counter) : "memory");
  return ticket;
}

// A barrier among THREADS threads. Number 0 is that of __syncthreads.
template <int THREADS> void sync_named(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }

// Counts toward such a barrier, and does not wait.
template <int THREADS> void arrive_named(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

// Makes the stores to shared memory that this thread has made or waited for visible to wgmma and to bulk copies.
inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

struct Barrier {
  u64 state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  // Arrives, and holds the phase open until tile loads have brought `bytes`.
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // These two hold the phase open, for tile loads or for this thread's `copy_16`s, and count as no arrival.
  void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for the whole warp.
  void arrive_as_warp() {
    __syncwarp();
    if (elect()) arrive();
  }

  // Arrives once this thread's `copy_16`s have landed.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  void wait(int parity) {
    asm volatile("{ .reg .pred done;"
                 "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// A position in a ring of buffers. Consumers wait for `parity()` on a stage's full barrier. The producer waits for
// its opposite on the empty barrier, which passes at once on the first lap.
template <int STAGES> struct Ring {
  u32 count = 0;
  int stage() const { return count % STAGES; }
  int parity() const { return count / STAGES % 2; }
  int previous_stage() const { return (count - 1) % STAGES; }
  void advance() { ++count; }
};

// Copies 16 bytes to shared memory, or zeros where `real` is false. Unlike a bulk copy, this counts as an ordinary
// store: wgmma may read it only after a `publish_shared`.
inline void copy_16(u32 to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// Waits until this thread's `copy_16`s have landed.
inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads one box of a tensor, innermost coordinate first. What lies outside the tensor reads as zeros.
inline void load_box(u32 to, const TensorMap& map, Barrier& full, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(shared_address(&full)), "r"(x), "r"(y), "r"(z) : "memory");
}

inline void load_box(u32 to, const TensorMap& map, Barrier& full, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(to), "l"(&map), "r"(shared_address(&full)), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// The same for what is read only once, so L2 is told not to keep it.
inline void load_box_streaming(u32 to, const TensorMap& map, Barrier& full, int x, int y, int z) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               "  cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               "  [%0], [%1, {%3, %4, %5}], [%2], policy; }"
               ::"r"(to), "l"(&map), "r"(shared_address(&full)), "r"(x), "r"(y), "r"(z) : "memory");
}

inline void load_bytes(u32 to, const void* from, int bytes, Barrier& full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&full)) : "memory");
}

// Adds floats from shared memory to global memory, atomically and in the background.
inline void add_bytes(float* to, u32 from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

inline void store_bytes(float* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

// Stores one box of a tensor in the background, but for what lies outside it. L2 is told not to keep it.
inline void store_box(const TensorMap& map, u32 from, int x, int y, int z) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               "  cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
               "  [%0, {%2, %3, %4}], [%1], policy; cp.async.bulk.commit_group; }"
               ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z) : "memory");
}

inline void store_box(const TensorMap& map, u32 from, int x, int y, int z, int w) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               "  cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
               "  [%0, {%2, %3, %4, %5}], [%1], policy; cp.async.bulk.commit_group; }"
               ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// Waits until this thread's bulk stores have reached global memory, so that a release covers them.
inline void finish_stores() { asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory"); }

// Waits until all but a lane's last PENDING `store_box`es have read their sources, in each lane of this warp.
template <int PENDING> void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
  __syncwarp();
}

// Waits until the `add_bytes` and `store_bytes` of this warp's lanes have read their sources.
inline void wait_for_adds() { wait_for_stores<0>(); }

// Threads of different blocks take turns at some global memory, which they write by `add_bytes` or `store_bytes`.
inline void await_turn(const int* counter, int turn) {
  for (int found = -1; found != turn;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(found) : "l"(counter) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// The release is needed although the copy is complete: with relaxed accesses, sums come out wrong on an H100.
inline void end_turn(int* counter, int turn) {
  finish_stores();
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(counter), "r"(turn + 1) : "memory");
}

// Adds one to a counter, after the stores that this thread has made or synchronised with. `await_turn` waits for it.
inline void count_done(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// For what will not be read again soon, so that it does not push operands out of L2.
inline Vector<T, 8> load_streaming(const T* from) {
  const uint4 value = __ldcs(reinterpret_cast<const uint4*>(from));
  return {value.x, value.y, value.z, value.w};
}

inline void store_streaming(T* to, Vector<T, 8> value) {
  __stcs(reinterpret_cast<uint4*>(to), uint4{value.words[0], value.words[1], value.words[2], value.words[3]});
}

// Stores four 8 x 8 matrices from wgmma's layout. Lane l gives the address of row l % 8 of matrix l / 8.
inline void store_matrices(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

inline void load_matrices(u32 from, u32& a, u32& b, u32& c, u32& d) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(from) : "memory");
}

inline Vector<T, 8> load_shared(u32 from) {
  Vector<T, 8> out;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(out.words[0]), "=r"(out.words[1]), "=r"(out.words[2]), "=r"(out.words[3]) : "r"(from) : "memory");
  return out;
}

inline float load_shared_float(u32 from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

inline void store_shared(u32 to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(value) : "memory");
}

inline void store_shared(u32 to, u16 value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"(value) : "memory");
}

inline void store_shared(u32 to, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
