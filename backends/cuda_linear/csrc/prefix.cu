// Turns (heads, parts, size) totals into running totals over the parts, in place.
#include <ptx.cuh>

// Mirrored in scan.py.
struct Arguments {
  float* sums;
  int heads, parts, size;
};

KERNEL(kThreads, 1) void linear_prefix(const __grid_constant__ Arguments args) {
  constexpr int kInFlight = 8;
  const unsigned size = args.size, blocks = (size + kThreads - 1) / kThreads;
  const unsigned head = blockIdx.x / blocks, index = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (index >= size) return;
  float* entry = args.sums + 1ULL * head * args.parts * size + index;
  float total = 0.f;
  int left = args.parts;
  for (; left >= kInFlight; left -= kInFlight, entry += kInFlight * size) {
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) values[i] = entry[i * size];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) entry[i * size] = total += values[i];
  }
  float values[kInFlight - 1];
#pragma unroll
  for (int i = 0; i < kInFlight - 1 && i < left; ++i) values[i] = entry[i * size];
#pragma unroll
  for (int i = 0; i < kInFlight - 1 && i < left; ++i) entry[i * size] = total += values[i];
}
