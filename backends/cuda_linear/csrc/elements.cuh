// The tensors' elements as bits, and their conversion to and from float. Needs kDtype.
#pragma once
#include <ptx.cuh>

constexpr int kElementBytes = kDtype == Dtype::float32 ? 4 : 2;
constexpr unsigned kAllLanes = 0xffffffffu;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// How many lanes share a row of `pieces` loads: a power of two, at most a warp.
__host__ __device__ constexpr int lanes_for(int pieces) {
  int lanes = 1;
  while (lanes < pieces && lanes < 32) lanes *= 2;
  return lanes;
}

template <int kLanes>
DEVICE float sum_over_lanes(float x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

template <typename T>
DEVICE T& at(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

// Two 16-bit elements in one word.
DEVICE unsigned pack_pair(float low, float high) {
  return kDtype == Dtype::float16 ? pack_float16(low, high) : pack_bfloat16(low, high);
}

DEVICE float pair_element(unsigned pair, int index) {
  if constexpr (kDtype == Dtype::float16) return float16_to_float(index ? pair >> 16 : pair);
  return __uint_as_float(index ? pair & 0xffff0000u : pair << 16);
}

template <bool kWhole> struct WordOf { using Type = unsigned; };
template <> struct WordOf<false> { using Type = unsigned short; };

// Adjacent elements that one instruction loads or stores.
template <int kCount>
struct alignas(kCount * kElementBytes) Piece {
  static constexpr int kBytes = kCount * kElementBytes;
  typename WordOf<kBytes >= 4>::Type words[ceil_div(kBytes, 4)];

  DEVICE float operator[](int i) const {
    if constexpr (kElementBytes == 4) return __uint_as_float(words[i]);
    return pair_element(words[i / 2], i % 2);
  }

  template <typename Other>
  DEVICE float minus_dot(const Other& other) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum -= (*this)[i] * other[i];
    return sum;
  }

  static DEVICE Piece from(const float (&values)[kCount]) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < ceil_div(kBytes, 4); ++i) {
      if constexpr (kElementBytes == 4) {
        piece.words[i] = __float_as_uint(values[i]);
      } else {
        piece.words[i] = pack_pair(values[2 * i], values[(2 * i + 1) % kCount]);
      }
    }
    return piece;
  }
};
