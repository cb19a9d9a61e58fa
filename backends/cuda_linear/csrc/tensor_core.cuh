// The multiplier for 16-bit inputs from sm80: sixteen rows a step, on tensor cores.
//
// A warp keeps its tile of the state transposed, (outer, inner), in float32 accumulators. Rounded
// in place, those registers are the right-hand operand of a x state, so the state never passes
// through memory. Warps that share columns each take a slice of `inner`, and the movers add up
// their outputs. Within a fragment, a lane holds row `group` and column `pair`.

template <bool kExact>  // see is_exact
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

  DEVICE void run(const Stage& stage, const Scores& scores, Partials& partials) {
    constexpr int kAtOnce = kExact && !kSumsOnly ? 1 : kChunk / 16;  // more would spill
#pragma unroll kAtOnce
    for (int row = 0; row < kChunk; row += 16) step(stage, scores, partials, row);
  }

 private:
  static constexpr int kSlices = kWarpInner / 16;
  static constexpr int kTiles = kWarpOuter / 16;
  static constexpr int kOwnSlices = ceil_div(kSlices, kOuterWarps);

  const Warp warp;
  const int group, pair;
  float matrix[kTiles][2 * kSlices][4] = {};
  // The state's vector. Every row of these accumulators is the same, so their lower halves hold
  // the second eight of sixteen entries.
  float key_sum[kOwnSlices][4] = {};  // forward: the sum of b
  float offset_sum[kTiles][4] = {};   // dq and dk: the sum of c, for dk times the offsets

  // What one step adds up for its sixteen rows.
  struct Sums {
    float out[2 * kTiles][4], denominator[4];
  };

  // The sixteen rows of c, for each tile. The two forms hold the same registers in another order,
  // but loading twice is far cheaper than the moves that reordering them for each product takes.
  struct Columns {
    unsigned right[kTiles][4];  // right-hand operands, two registers for each eight columns
    unsigned left[kTiles][4];   // transposed, as a left-hand operand
    Wide weighted[kTiles][4];   // reversed passes: that, times each row's weight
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

  DEVICE void step(const Stage& stage, const Scores& scores, Partials& partials, int first_row) {
    const Columns c = load_columns(stage, first_row);
    Sums sums = {};
    if constexpr (kOuterIsFeatures) apply_offsets(sums, c, stage, first_row);
    if constexpr (!kSumsOnly) add_own_rows(sums, c, scores, first_row);
#pragma unroll
    for (int k = 0; k < kSlices; ++k) {
      if constexpr (!kSumsOnly) read_slice(sums, stage, first_row, k);
      update_slice(c, stage, first_row, k);
    }
    if constexpr (!kSumsOnly) write(sums, stage, partials, first_row);
  }

  DEVICE Columns load_columns(const Stage& stage, int first_row) const {
    Columns c;
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      const int column = warp.outer * kWarpOuter + 16 * m;
      load_matrices_transposed(c.left[m], across<OuterTile>(stage.c, first_row, column));
      if constexpr (!kSumsOnly || kOuterIsFeatures) {
        load_matrices_transposed(c.right[m], down<OuterTile>(stage.c, first_row, column));
      }
#pragma unroll
      for (int i = 0; i < 4 * kReversed; ++i) {
        const Two weight = at<Two>(stage.weight + first_row + i / 2 * 8 + pair);
        c.weighted[m][i] = Wide::round(pair_element(c.left[m][i], 0) * weight.low,
                                       pair_element(c.left[m][i], 1) * weight.high);
      }
    }
    return c;
  }

  // The denominator's share of dq and dk, from the rows before this step.
  DEVICE void apply_offsets(Sums& sums, const Columns& c, const Stage& stage, int first_row) {
    const bool owned = warp.inner == 0;
    const float* offsets = stage.offset + first_row;
    if constexpr (!kSumsOnly) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float by_row = kReversed ? 1.f : owned ? offsets[group + i / 2 * 8] : 0.f;
#pragma unroll
        for (int n = 0; n < 2 * kTiles; ++n) {
          sums.out[n][i] = by_row * offset_sum[n / 2][n % 2 * 2 + i % 2];
        }
      }
    }
    if constexpr (!kReversed && kExact) {
#pragma unroll
      for (int m = 0; m < kTiles; ++m) add_rows(offset_sum[m], ones_if(owned), c.right[m]);
    } else {
      // To cancel exactly, the weights must come with the c that the matrix takes, rounded alike.
      const auto factors = [&](int row) {
        if constexpr (!kReversed) return owned ? Two{1.f, 1.f} : Two{};
        const Two offset = at<Two>(offsets + row);
        const Two weight = kExact ? Two{1.f, 1.f} : at<Two>(stage.weight + first_row + row);
        return owned ? Two{offset.low * weight.low, offset.high * weight.high} : Two{};
      };
      Two first = factors(pair), second = factors(8 + pair);
#pragma unroll
      for (int part = 0; part < 1 + kExact; ++part) {
        const Wide low = Wide::take(first.low, first.high), zero = {};
        const Wide high = Wide::take(second.low, second.high);
        const Wide left[2][4] = {{low, zero, high, zero}, {zero, low, zero, high}};
#pragma unroll
        for (int n = 0; n < 2 * kTiles; ++n) {
          const Wide* weighted = c.weighted[n / 2] + n % 2;
          if constexpr (kExact) mma(offset_sum[n / 2], left[n % 2], weighted[0], weighted[2]);
          else times_columns(offset_sum[n / 2], left[n % 2], c, n);
        }
      }
    }
  }

  // One of the state's vectors += ones x sixteen rows
  static DEVICE void add_rows(float (&sum)[4], unsigned ones, const unsigned (&rows)[4]) {
    add_product<kExact>(sum, {ones, 0u, ones, 0u}, rows[0], rows[1]);
    add_product<kExact>(sum, {0u, ones, 0u, ones}, rows[2], rows[3]);
  }

  // sum += left x the n-th eight columns of c
  static DEVICE void times_columns(float (&sum)[4], const Wide (&left)[4], const Columns& c, int n) {
    const unsigned* right = c.right[n / 2] + n % 2 * 2;
    mma(sum, left, Wide::from(right[0]), Wide::from(right[1]));
  }

  // out += a x state
  DEVICE void read_slice(Sums& sums, const Stage& stage, int first_row, int k) const {
    // dk's cancellation does not grow with the length, so it needs fewer bits.
    constexpr int kParts = !kExact ? 1 : Wide::kTf32 || kReversed ? 2 : 3;
    unsigned a[4];
    load_matrices(a, down<InnerTile>(stage.inner[kA], first_row, slice_start(k)));
    const Wide wide[4] = {Wide::from(a[0]), Wide::from(a[1]), Wide::from(a[2]), Wide::from(a[3])};
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) {
      const float* low = matrix[n / 2][2 * k] + n % 2 * 2;
      const float* high = matrix[n / 2][2 * k + 1] + n % 2 * 2;
      add_in_parts<kParts>(sums.out[n], wide, low, high);
    }
    if (kDivides && k < kOwnSlices) {
      const float* sum = key_sum[k % kOwnSlices];
      add_in_parts<kParts>(sums.denominator, wide, sum, sum + 2);
    }
  }

  // state' += c' x b
  DEVICE void update_slice(const Columns& c, const Stage& stage, int first_row, int k) {
    unsigned b[4];
    load_matrices_transposed(b, down<InnerTile>(stage.inner[kB], first_row, slice_start(k)));
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        float (&sum)[4] = matrix[m][2 * k + n];
        if constexpr (kReversed) {
          mma(sum, c.weighted[m], Wide::from(b[2 * n]), Wide::from(b[2 * n + 1]));
        } else {
          add_product<kExact>(sum, c.left[m], b[2 * n], b[2 * n + 1]);
        }
      }
    }
    if (kPass == Pass::forward && k < kOwnSlices) {
      add_rows(key_sum[k % kOwnSlices], ones_if(owns_slice(k)), b);
    }
  }

  // out += scores x c
  DEVICE void add_own_rows(Sums& sums, const Columns& c, const Scores& all, int first_row) const {
    Wide scores[4] = {};
    if (kInnerWarps == 1 || warp.inner == 0) read_scores(scores, all, first_row / 16);
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) times_columns(sums.out[n], scores, c, n);
    if constexpr (kDivides) {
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
      if (kDivides && pair == 0) {
        partials.denominators[row][warp.index] = sums.denominator[i];
      }
    }
  }
};
