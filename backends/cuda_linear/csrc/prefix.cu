// Turns (heads, parts, size) totals into running totals over the parts, in place.
#include <ptx.cuh>

// Mirrored by PREFIX_ARGUMENTS in scan.py.
struct Arguments {
  float* sums;
  int heads, parts, size;
};

KERNEL(kThreads, 1) void linear_prefix(const __grid_constant__ Arguments args) {
  constexpr int kInFlight = 16;
  const long long index = 1LL * blockIdx.x * kThreads + threadIdx.x, size = args.size;
  if (index >= args.heads * size) return;
  float* column = args.sums + index / size * args.parts * size + index % size;
  float total = 0.f;
  for (int first = 0; first < args.parts; first += kInFlight) {
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      values[i] = first + i < args.parts ? column[(first + i) * size] : 0.f;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      total += values[i];
      if (first + i < args.parts) column[(first + i) * size] = total;
    }
  }
}
