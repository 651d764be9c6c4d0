// Hopper's asynchronous matrix instructions, on elements of type T with fp32 sums.
//
// A warpgroup computes 64 x N. Its warp w holds rows 16w to 16w + 15, and in it lane l holds, for each j < N / 8,
//   d[4j], d[4j + 1]      row l / 4,     columns 8j + 2 (l % 4) and the next
//   d[4j + 2], d[4j + 3]  row l / 4 + 8, the same columns.
#pragma once
#include "pipeline.cuh"

// Which dimension of an operand is contiguous: the one summed over, or the other.
enum Major { K_MAJOR, MN_MAJOR };

// An operand in shared memory: panels of rows of 64 elements, under the 128-byte swizzle.
template <Major MAJOR> struct Operand {
  u64 descriptor;
  u32 panel_bytes;

  Operand(u32 address, u32 panel_bytes) : panel_bytes(panel_bytes) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * ROW_BYTES / 16) << 32;
    descriptor = SWIZZLE_128 | EIGHT_ROWS | (MAJOR == MN_MAJOR ? panel_bytes / 16 : 1) << 16 | (address & 0x3ffff) / 16;
  }

  // The i-th 16 elements of the dimension summed over.
  u64 slice(int i) const {
    const u32 bytes = MAJOR == MN_MAJOR ? i * 16 * ROW_BYTES : i / 4 * panel_bytes + i % 4 * 32;
    return descriptor & 0xffffffff00000000ull | u32(descriptor) + bytes / 16;
  }
};

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups are still running.
template <int PENDING> void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler takes wgmma for synchronous. This stops it from moving uses of the sums across a wait.
template <int N> void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

#define QUOTED(x) #x
#define WGMMA_NAME(n, type) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." QUOTED(type) "." QUOTED(type)

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_48(i) SUMS_32(i), SUMS_16(i + 32)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_96(i) SUMS_64(i), SUMS_32(i + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)

#define NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// d = a b, or d += a b, over slice i of the operands, of which `a` may be in registers as `to_operand` leaves it.
// The arguments after `count` number the instruction's operands that follow the sums.
#define DEFINE_WGMMA(n, count, p0, p1, p2, p3, p4, p5, p6)                                                          \
  template <Major A, Major B> void wgmma(float (&d)[count], Operand<A> a, Operand<B> b, int i, bool add) {          \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #p2 ", 0; " WGMMA_NAME(n, T) " {" NAMES_##count "}, "       \
                 "%" #p0 ", %" #p1 ", add, 1, 1, %" #p3 ", %" #p4 "; }"                                             \
                 : SUMS_##count(0)                                                                                  \
                 : "l"(a.slice(i)), "l"(b.slice(i)), "r"(int(add)), "n"(int(A)), "n"(int(B)));                      \
  }                                                                                                                 \
  template <int WORDS, Major B> void wgmma(float (&d)[count], const u32 (&a)[WORDS], Operand<B> b, int i, bool add) { \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #p5 ", 0; " WGMMA_NAME(n, T) " {" NAMES_##count "}, "       \
                 "{%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4 ", add, 1, 1, %" #p6 "; }"                       \
                 : SUMS_##count(0)                                                                                  \
                 : "r"(a[4 * i]), "r"(a[4 * i + 1]), "r"(a[4 * i + 2]), "r"(a[4 * i + 3]), "l"(b.slice(i)),         \
                   "r"(int(add)), "n"(int(B)));                                                                     \
  }

DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

// The same on E4M3, whose slices have 32 elements in the same bytes.
inline void wgmma_fp8(float (&d)[64], Operand<K_MAJOR> a, Operand<K_MAJOR> b, int i, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;"
               "  wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" NAMES_64 "}, %64, %65, add, 1, 1; }"
               : SUMS_64(0) : "l"(a.slice(i)), "l"(b.slice(i)), "r"(int(add)));
}

// An `a` that serves many products. Its first HELD columns are kept in registers, which spares shared memory the reads.
template <int HELD> struct HeldOperand {
  Operand<K_MAJOR> whole;
  u32 words[HELD > 0 ? HELD / 4 : 4];

  HeldOperand(u32 address, u32 panel_bytes) : whole(address, panel_bytes) {
    const int lane = lane_index(), row = threadIdx.x % WARPGROUP / 32 * 16 + lane % 16;
#pragma unroll
    for (int i = 0; i < HELD / 16; ++i)
      load_matrices(address + i / 4 * panel_bytes + swizzled(row, i % 4 * 2 + lane / 16), words[4 * i],
                    words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
  }
};

template <int COUNT, int HELD, Major B>
void wgmma(float (&d)[COUNT], const HeldOperand<HELD>& a, Operand<B> b, int i, bool add) {
  if (i < HELD / 16) wgmma(d, a.words, b, i, add);
  else wgmma(d, a.whole, b, i, add);
}

// Starts d = a b, or d += a b, over K elements, as one group.
template <int K, int COUNT, class A, Major B> void multiply(float (&d)[COUNT], const A& a, Operand<B> b, bool add) {
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < K / 16; ++i) wgmma(d, a, b, i, add || i > 0);
  wgmma_commit();
}

// One product's sums are laid out as the next one's `a` must be.
template <int COUNT> void to_operand(u32 (&a)[COUNT / 2], const float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) a[i] = pack<T>(d[2 * i], d[2 * i + 1]);
}

template <int COUNT> void from_operand(float (&d)[COUNT], const u32 (&a)[COUNT / 2]) {
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) {
    const float2 pair = unpack<T>(a[i]);
    d[2 * i] = pair.x;
    d[2 * i + 1] = pair.y;
  }
}
