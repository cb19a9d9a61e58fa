// Every hardware instruction that the kernels name. Inline PTX, because the CUDA headers that pip
// installs are not complete enough to compile.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, residents) extern "C" __global__ __launch_bounds__(threads, residents)

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Warps may reach this from different places in the code. Barrier 0 waits for the whole block.
// One barrier would order the accesses. The second costs nothing measurable, and without it
// compute-sanitizer's racecheck at times flags the first read that follows.
template <int kName, int kThreads>
DEVICE void barrier() {
  __syncwarp();
  if constexpr (kName == 0) {
    asm volatile("bar.sync 0;\n bar.sync 0;" ::: "memory");
  } else {
    asm volatile("bar.sync %0, %1;\n bar.sync %0, %1;" :: "n"(kName), "n"(kThreads) : "memory");
  }
}

DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

constexpr bool kHasAsyncCopy = __CUDA_ARCH__ >= 800;

// Starts a copy from global to shared memory. An invalid source is not read, and gives zeros.
template <int kBytes>
DEVICE void copy_async(void* target, const void* source, bool valid) {
  const int size = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(target)), "l"(source), "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(shared_address(target)), "l"(source), "n"(kBytes), "r"(size));
  }
}

DEVICE void commit_copies() {
  if constexpr (kHasAsyncCopy) asm volatile("cp.async.commit_group;");
}

// Returns when no more than kPending of this thread's committed groups are unfinished.
template <int kPending>
DEVICE void wait_for_copies() {
  if constexpr (kHasAsyncCopy) asm volatile("cp.async.wait_group %0;" :: "n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8.
DEVICE void load_matrices(unsigned (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)));
}

DEVICE void load_matrices_transposed(unsigned (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(row)));
}

#define DEFINE_MMA(name, shape, type)                                                          \
  DEVICE void name(float (&sum)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,        \
                   unsigned b0, unsigned b1) {                                                 \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                        \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                               \
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                               \
  }
DEFINE_MMA(mma_float16, "m16n8k16", "f16")
DEFINE_MMA(mma_bfloat16, "m16n8k16", "bf16")
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")

DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

DEVICE unsigned round_to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

DEVICE float float16_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE unsigned pack_float16(float low, float high) {
  unsigned bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(bits) : "f"(low), "f"(high));
#endif
  return bits;
}

DEVICE unsigned pack_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
#else
  auto nearest_even = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return nearest_even(low) | nearest_even(high) << 16;
#endif
}
