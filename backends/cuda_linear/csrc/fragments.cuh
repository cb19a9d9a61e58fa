// The tensor cores' operands. In a fragment, a lane holds rows lane / 4 and lane / 4 + 8, and two
// adjacent columns from lane % 4 * 2.
#pragma once
#include "elements.cuh"

// Two adjacent elements of an operand that may lie outside float16's range: a sum over the
// sequence, or a gradient divided by one. bfloat16 has the range. For float16 we use TF32, which
// has the same precision.
struct Wide {
  static constexpr bool kTf32 = kDtype == Dtype::float16;
  unsigned first, second;

  static DEVICE Wide round(float low, float high) {
    if constexpr (kTf32) return {round_to_tf32(low), round_to_tf32(high)};
    return {pack_pair(low, high), 0};
  }
  // Rounds two numbers, and leaves in them what that lost.
  static DEVICE Wide take(float& low, float& high) {
    const Wide rounded = round(low, high);
    low -= kTf32 ? __uint_as_float(rounded.first) : pair_element(rounded.first, 0);
    high -= kTf32 ? __uint_as_float(rounded.second) : pair_element(rounded.first, 1);
    return rounded;
  }
  static DEVICE Wide from(unsigned pair) {
    if constexpr (!kTf32) return {pair, 0};
    return {__float_as_uint(pair_element(pair, 0)), __float_as_uint(pair_element(pair, 1))};
  }
};

// sum (16 x 8) += a (16 x 16) x b (16 x 8)
DEVICE void mma(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (kDtype == Dtype::float16) {
    mma_float16(sum, a[0], a[1], a[2], a[3], b0, b1);
  } else {
    mma_bfloat16(sum, a[0], a[1], a[2], a[3], b0, b1);
  }
}

DEVICE void mma(float (&sum)[4], const Wide (&a)[4], Wide b0, Wide b1) {
  if constexpr (Wide::kTf32) {  // TF32 numbers the summed index differently, but alike in a and b
    mma_tf32(sum, a[0].first, a[1].first, a[0].second, a[1].second, b0.first, b0.second);
    mma_tf32(sum, a[2].first, a[3].first, a[2].second, a[3].second, b1.first, b1.second);
  } else {
    mma_bfloat16(sum, a[0].first, a[1].first, a[2].first, a[3].first, b0.first, b1.first);
  }
}

// The tensor cores round their sums towards zero, an error that a long sum piles up. With kApart
// the last addition is left to the ordinary adders.
template <bool kApart>
DEVICE void add_product(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  float product[4] = {};
  mma(kApart ? product : sum, a, b0, b1);
#pragma unroll
  for (int i = 0; i < 4 * kApart; ++i) sum[i] += product[i];
}

// The same where a lane holds two pairs of b in float32, to be rounded in kParts parts.
template <int kParts>
DEVICE void add_in_parts(float (&sum)[4], const Wide (&a)[4], const float* low, const float* high) {
  float rest[4] = {low[0], low[1], high[0], high[1]}, product[4] = {};
  const Wide b0 = Wide::take(rest[0], rest[1]), b1 = Wide::take(rest[2], rest[3]);
  if constexpr (kParts > 1) add_in_parts<kParts - 1>(product, a, rest, rest + 2);
  mma(kParts > 1 ? product : sum, a, b0, b1);
#pragma unroll
  for (int i = 0; i < 4 * (kParts > 1); ++i) sum[i] += product[i];
}

struct alignas(8) Two { float low, high; };

// A lane's address for loading a 16 x 16 square of a tile, its quarters taken down or across.
template <typename Layout>
DEVICE const char* down(const char* tile, int row, int column) {
  const unsigned lane = threadIdx.x % 32;
  return tile + Layout::offset(lane % 16, column + lane / 16 * 8) + row * Layout::kPitch;
}
template <typename Layout>
DEVICE const char* across(const char* tile, int row, int column) {
  const unsigned lane = threadIdx.x % 32, own_row = lane % 8 + lane / 16 * 8;
  return tile + Layout::offset(own_row, column + lane / 8 % 2 * 8) + row * Layout::kPitch;
}
