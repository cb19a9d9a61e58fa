// Stands in for csrc/ptx.cuh, so that g++ can run the kernels on a CPU. Each thread of a block is
// a fibre, and the warp-wide instructions follow the PTX manual's layouts. It is as unkind as the
// hardware may be: shared memory starts as NaN, a copy lands only when it is waited for, and each
// warp runs as far ahead of the others as the barriers allow.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

#define DEVICE inline
#define KERNEL(threads, residents) static
#define __host__
#define __device__
#define __grid_constant__

struct Index { unsigned x; };
static Index threadIdx, blockIdx;

namespace emulator {
struct Copy { void* target; const void* source; int bytes; bool valid; };
struct Barrier { int arrived, generation; };
struct Fibre {
  jmp_buf resume;
  bool started, done;
  const Barrier* awaited;
  int generation;
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
};

constexpr int kStack = 1 << 16;
alignas(128) static char shared[1 << 18], stacks[1024][kStack];
static Fibre fibres[1024];
static jmp_buf scheduler;
static Barrier named[2], warps[32];
static int threads;
static void (*body)();

static void wait(Barrier& barrier, int count) {
  if (++barrier.arrived == count) {
    barrier = {0, barrier.generation + 1};
    return;
  }
  Fibre& self = fibres[threadIdx.x];
  self.awaited = &barrier;
  self.generation = barrier.generation;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

// Every lane's value. A lane is at most one exchange ahead, so two buffers are enough.
template <typename T>
const T* exchange(const T& value) {
  static T values[32][2][32];
  Barrier& barrier = warps[threadIdx.x / 32];
  T* lanes = values[threadIdx.x / 32][barrier.generation % 2];
  lanes[threadIdx.x % 32] = value;
  wait(barrier, 32);
  return lanes;
}

static void start() {
  body();
  fibres[threadIdx.x].done = true;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) static bool advance(int thread) {
  Fibre& fibre = fibres[thread];
  if (fibre.done || (fibre.awaited && fibre.awaited->generation == fibre.generation)) return false;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return true;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, kStack};
  makecontext(&context, start, 0);
  return setcontext(&context);
}

// False if the threads deadlock.
static bool run_block() {
  std::memset(shared, 0xff, sizeof shared);
  for (int thread = 0; thread < threads; ++thread) fibres[thread] = {};
  for (bool any = true; any;) {
    any = false;
    for (int turn = 0; turn < threads / 32; ++turn) {
      const int warp = blockIdx.x % 2 ? turn : threads / 32 - 1 - turn;
      for (bool moved = true; moved; any |= moved) {
        moved = false;
        for (int lane = 0; lane < 32; ++lane) moved |= advance(32 * warp + lane);
      }
    }
  }
  for (int thread = 0; thread < threads; ++thread) {
    if (!fibres[thread].done) return false;
  }
  return true;
}

template <typename Arguments>
bool launch(void (*kernel)(Arguments), int blocks, int block_threads, const void* bytes, int size) {
  if (size != sizeof(Arguments)) return false;
  static Arguments arguments;
  static void (*function)(Arguments);
  std::memcpy(&arguments, bytes, size);
  function = kernel;
  body = [] { function(arguments); };
  threads = block_threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (!run_block()) return false;
  }
  return true;
}
}  // namespace emulator

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fast_exp2(float x) { return exp2f(x); }

inline int __shfl_sync(unsigned, int x, int lane) { return emulator::exchange(x)[lane]; }
inline float __shfl_xor_sync(unsigned, float x, int distance) {
  return emulator::exchange(x)[threadIdx.x % 32 ^ distance];
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const bool* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline char* shared_memory() { return emulator::shared; }
template <int kName, int kThreads>
void barrier() { emulator::wait(emulator::named[kName], kThreads); }
inline void prefetch_to_l2(const void*) {}

constexpr bool kHasAsyncCopy = SM >= 80;

template <int kBytes>
void copy_async(void* target, const void* source, bool valid) {
  std::memset(target, 0xff, kBytes);
  emulator::fibres[threadIdx.x].open.push_back({target, source, kBytes, valid});
}
inline void commit_copies() {
  auto& self = emulator::fibres[threadIdx.x];
  self.committed.push_back(std::move(self.open));
}
template <int kPending>
void wait_for_copies() {
  auto& groups = emulator::fibres[threadIdx.x].committed;
  for (; groups.size() > kPending; groups.pop_front()) {
    for (const auto& copy : groups.front()) {
      std::memset(copy.target, 0, copy.bytes);
      if (copy.valid) std::memcpy(copy.target, copy.source, copy.bytes);
    }
  }
}

inline void load_matrices(unsigned (&out)[4], const void* row) {
  const auto* rows = emulator::exchange(static_cast<const unsigned*>(row));
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) out[i] = rows[8 * i + lane / 4][lane % 4];
}
inline void load_matrices_transposed(unsigned (&out)[4], const void* row) {
  const auto* rows = emulator::exchange(static_cast<const unsigned short*>(row));
  const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    out[i] = rows[8 * i + pair][group] | unsigned(rows[8 * i + pair + 1][group]) << 16;
  }
}

inline float float16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned pack_float16(float low, float high) {
  auto bits = [](float x) { return unsigned(__builtin_bit_cast(unsigned short, _Float16(x))); };
  return bits(low) | bits(high) << 16;
}
inline unsigned pack_bfloat16(float low, float high) {
  auto bits = [](float x) {
    return x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16;
  };
  return bits(low) | bits(high) << 16;
}
inline unsigned round_to_tf32(float x) {
  return x != x ? 0x7fffffff : (__float_as_uint(x) + 0x1000) & ~0x1fffu;
}

// A register holds kPacked consecutive entries along the summed index.
template <int kPacked, typename Decode>
__attribute__((noinline)) void emulated_mma(float (&sum)[4], const unsigned (&words)[6],
                                            Decode decode) {
  struct Registers { float values[6][kPacked]; } own;
  for (int i = 0; i < 6 * kPacked; ++i) {
    own.values[i / kPacked][i % kPacked] = decode(words[i / kPacked] >> 16 * (i % kPacked));
  }
  const Registers* lanes = emulator::exchange(own);
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 8 * kPacked; ++k) {
      const int half = k / (4 * kPacked), lane = k / kPacked % 4;
      sum[i] += lanes[row % 8 * 4 + lane].values[row / 8 + 2 * half][k % kPacked] *
                lanes[column * 4 + lane].values[4 + half][k % kPacked];
    }
  }
}

#define DEFINE_MMA(name, packed, decoded)                                                 \
  inline void name(float (&sum)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3,   \
                   unsigned b0, unsigned b1) {                                            \
    emulated_mma<packed>(sum, {a0, a1, a2, a3, b0, b1}, [](unsigned x) { return decoded; }); \
  }
DEFINE_MMA(mma_float16, 2, float16_to_float(x))
DEFINE_MMA(mma_bfloat16, 2, __uint_as_float(x << 16))
DEFINE_MMA(mma_tf32, 1, __uint_as_float(x & ~0x1fffu))
