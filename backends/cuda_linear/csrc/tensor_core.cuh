// The multiplier for 16-bit inputs from sm80: sixteen rows a step, on tensor cores.
//
// A warp keeps its tile of the state transposed, (outer, inner), in float32 accumulators. Rounded
// in place, those registers are the right-hand operand of a x state, so the state never passes
// through memory. Each warp forms the scores a x b' over its own slice of `inner` only: the
// outputs are linear in them, so the movers' sum over warps completes them.
//
// In a fragment, a lane holds rows `group` and `group` + 8, and columns `pair` and `pair` + 1.
#pragma once
#include "layout.cuh"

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

struct alignas(8) Two { float low, high; };

class Multiplier {
 public:
  DEVICE explicit Multiplier(const Warp& warp)
      : warp(warp), group(warp.lane / 4), pair(warp.lane % 4 * 2) {}

  template <bool kWrite>
  DEVICE void transfer(const State& state, int first_column) {
    const int first = first_column + warp.outer * kWarpOuter;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = group + i / 2 * 8, column = pair + i % 2;
#pragma unroll
      for (int n = 0; n < 2 * kSlices; ++n) {
#pragma unroll
        for (int m = 0; m < kTiles; ++m) {
          const int inner = slice_start(n / 2) + n % 2 * 8 + column;
          state.matrix_entry<kWrite>(matrix[m][n][i], inner, first + 16 * m + row);
        }
      }
      if constexpr (kPass == Pass::forward) {
        const bool may_write = group == 0 && first_column == 0;
#pragma unroll
        for (int k = 0; k < kOwnSlices; ++k) {
          state.vector_entry<kWrite>(key_sum[k][i], slice_start(k) + i / 2 * 8 + column,
                                     owns_slice(k) && (!kWrite || may_write));
        }
      } else if constexpr (kOuterIsFeatures) {
#pragma unroll
        for (int m = 0; m < kTiles; ++m) {
          state.vector_entry<kWrite>(offset_sum[m][i], first + 16 * m + i / 2 * 8 + column,
                                     warp.inner == 0 && (!kWrite || group == 0));
        }
      }
    }
  }

  DEVICE void run(const Stage& stage, Partials& partials) {
#pragma unroll
    for (int row = 0; row < kChunk; row += 16) step(stage, partials, row);
  }

 private:
  static constexpr int kSlices = kWarpInner / 16;
  static constexpr int kTiles = kWarpOuter / 16;
  static constexpr int kOwnSlices = ceil_div(kSlices, kOuterWarps);

  const Warp warp;
  const int group, pair;
  float matrix[kTiles][2 * kSlices][4];
  // The state's vector. Every row of these accumulators is the same, so their lower halves hold
  // the second eight of sixteen entries.
  float key_sum[kOwnSlices][4];  // forward: the sum of b
  float offset_sum[kTiles][4];   // dq and dk: the sum of c, weighted for dk by the offsets

  // What one step adds up for its sixteen rows.
  struct Sums {
    float scores[2][4], out[2 * kTiles][4], denominator[4];
  };

  // The sixteen rows of c, transposed, as a left-hand operand for each tile. Registers n and n + 2
  // are also c itself, as the right-hand operand for the tile's n-th eight columns.
  struct Columns {
    unsigned raw[kTiles][4];
    Wide wide[kTiles][4];  // reversed passes: times each row's weight
  };

  // Warps that share a slice of `inner` start at different places in it, and each keeps the key
  // sum for the first kOwnSlices that it visits.
  DEVICE int slice_start(int k) const {
    const unsigned turned = kPass == Pass::forward ? k + warp.outer * kOwnSlices : k;
    return warp.inner * kWarpInner + turned % kSlices * 16;
  }
  DEVICE bool owns_slice(int k) const {
    return kSlices % kOuterWarps == 0 || k + warp.outer * kOwnSlices < kSlices;
  }

  static DEVICE unsigned ones_if(bool condition) { return condition ? pack_pair(1.f, 1.f) : 0; }

  // This lane's address for loading a 16 x 16 square, whose quarters are taken down or across.
  template <typename Layout>
  DEVICE const char* down(const char* tile, int row, int column) const {
    const unsigned lane = warp.lane;
    return tile + Layout::offset(lane % 16, column + lane / 16 * 8) + row * Layout::kPitch;
  }
  template <typename Layout>
  DEVICE const char* across(const char* tile, int row, int column) const {
    const unsigned lane = warp.lane, own_row = lane % 8 + lane / 16 * 8;
    return tile + Layout::offset(own_row, column + lane / 8 % 2 * 8) + row * Layout::kPitch;
  }

  DEVICE void step(const Stage& stage, Partials& partials, int first_row) {
    const Columns c = load_columns(stage, first_row);
    Sums sums = {};
    if constexpr (kOuterIsFeatures) apply_offsets(sums, c, stage, first_row);
#pragma unroll
    for (int k = 0; k < kSlices; ++k) {
      if constexpr (!kSumsOnly) read_slice(sums, stage, first_row, k);
      update_slice(c, stage, first_row, k);
    }
    if constexpr (!kSumsOnly) {
      add_own_rows(sums, c);
      write(sums, stage, partials, first_row);
    }
  }

  DEVICE Columns load_columns(const Stage& stage, int first_row) const {
    Columns c;
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      const int column = warp.outer * kWarpOuter + 16 * m;
      load_matrices_transposed(c.raw[m], across<OuterTile>(stage.c, first_row, column));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* weight = stage.weight + first_row + i / 2 * 8 + pair;
        c.wide[m][i] = kReversed ? Wide::round(pair_element(c.raw[m][i], 0) * weight[0],
                                               pair_element(c.raw[m][i], 1) * weight[1])
                                 : Wide::from(c.raw[m][i]);
      }
    }
    return c;
  }

  // The denominator's share of dq and dk: the query's offset joins each of its scores.
  DEVICE void apply_offsets(Sums& sums, const Columns& c, const Stage& stage, int first_row) {
    const bool owned = warp.inner == 0;
    const float* offsets = stage.offset + first_row;
    const auto for_columns = [&](int n) { return owned ? at<Two>(offsets + 8 * n + pair) : Two{}; };
    const Two by_column[2] = {for_columns(0), for_columns(1)};
    if constexpr (!kSumsOnly) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float by_row = kReversed ? 1.f : owned ? offsets[group + i / 2 * 8] : 0.f;
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          sums.scores[n][i] = !kReversed ? by_row : i % 2 ? by_column[n].high : by_column[n].low;
        }
#pragma unroll
        for (int n = 0; n < 2 * kTiles; ++n) {
          sums.out[n][i] = by_row * offset_sum[n / 2][n % 2 * 2 + i % 2];
        }
      }
    }
    const Wide one = Wide::from(ones_if(owned)), zero = {};
    const Wide low = kReversed ? Wide::round(by_column[0].low, by_column[0].high) : one;
    const Wide high = kReversed ? Wide::round(by_column[1].low, by_column[1].high) : one;
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      mma(offset_sum[m], {low, zero, high, zero}, c.wide[m][0], c.wide[m][2]);
      mma(offset_sum[m], {zero, low, zero, high}, c.wide[m][1], c.wide[m][3]);
    }
  }

  // out += a x state, and scores += a x b'
  DEVICE void read_slice(Sums& sums, const Stage& stage, int first_row, int k) const {
    unsigned a[4], b[4];
    load_matrices(a, down<InnerTile>(stage.a, first_row, slice_start(k)));
    load_matrices(b, across<InnerTile>(stage.b, first_row, slice_start(k)));
    mma(sums.scores[0], a, b[0], b[1]);
    mma(sums.scores[1], a, b[2], b[3]);
    const Wide wide[4] = {Wide::from(a[0]), Wide::from(a[1]), Wide::from(a[2]), Wide::from(a[3])};
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) {
      const float* low = matrix[n / 2][2 * k] + n % 2 * 2;
      const float* high = matrix[n / 2][2 * k + 1] + n % 2 * 2;
      mma(sums.out[n], wide, Wide::round(low[0], low[1]), Wide::round(high[0], high[1]));
    }
    if (kPass == Pass::forward && kNormalize && k < kOwnSlices) {
      const float* sum = key_sum[k % kOwnSlices];
      mma(sums.denominator, wide, Wide::round(sum[0], sum[1]), Wide::round(sum[2], sum[3]));
    }
  }

  // state' += c' x b
  DEVICE void update_slice(const Columns& c, const Stage& stage, int first_row, int k) {
    unsigned b[4];
    load_matrices_transposed(b, down<InnerTile>(stage.b, first_row, slice_start(k)));
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        float (&sum)[4] = matrix[m][2 * k + n];
        if constexpr (kReversed) {
          mma(sum, c.wide[m], Wide::from(b[2 * n]), Wide::from(b[2 * n + 1]));
        } else {
          mma(sum, c.raw[m], b[2 * n], b[2 * n + 1]);
        }
      }
    }
    if (kPass == Pass::forward && k < kOwnSlices) {
      const unsigned ones = ones_if(owns_slice(k));
      mma(key_sum[k % kOwnSlices], {ones, 0u, ones, 0u}, b[0], b[1]);
      mma(key_sum[k % kOwnSlices], {0u, ones, 0u, ones}, b[2], b[3]);
    }
  }

  // out += (the lower triangle of the scores) x c
  DEVICE void add_own_rows(Sums& sums, const Columns& c) const {
    const auto diagonal = [&](const float* scores) {
      return Wide::round(pair <= group ? scores[0] : 0.f, pair < group ? scores[1] : 0.f);
    };
    const Wide scores[4] = {diagonal(sums.scores[0]),
                            Wide::round(sums.scores[0][2], sums.scores[0][3]), Wide{},
                            diagonal(sums.scores[1] + 2)};
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) {
      mma(sums.out[n], scores, c.wide[n / 2][n % 2], c.wide[n / 2][n % 2 + 2]);
    }
    if constexpr (kPass == Pass::forward && kNormalize) {
      const Wide ones = Wide::from(ones_if(warp.outer == 0));
      mma(sums.denominator, scores, ones, ones);
    }
  }

  DEVICE void write(const Sums& sums, const Stage& stage, Partials& partials, int first_row) const {
    const unsigned place = Partials::place(warp.outer * kWarpOuter + pair);
    float* corner = &partials.values[warp.inner][group][place];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int row = first_row + group + 4 * i;
      const float weight = kPass == Pass::dq ? stage.weight[row] : 1.f;
      float* target = corner + (first_row + 4 * i) * Partials::kPitch;
#pragma unroll
      for (int n = 0; n < 2 * kTiles; ++n) {
        const Two two = {weight * sums.out[n][i], weight * sums.out[n][i + 1]};
        at<Two>(target + Partials::place(8 * n)) = two;
      }
      if (kPass == Pass::forward && kNormalize && pair == 0) {
        partials.denominators[row][warp.index] = sums.denominator[i];
      }
    }
  }
};
