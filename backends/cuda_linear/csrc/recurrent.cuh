// The multiplier for float32, for sm75 and for a few tokens: the recurrence itself, one row at a
// time, in float32. A lane keeps whole columns of its warp's tile of the state.

template <bool kExact>  // it always is
class Multiplier {
 public:
  DEVICE explicit Multiplier(const Warp& warp) : warp(warp) {}

  template <bool kWrite>
  DEVICE void transfer(const State& state, int first_column) {
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
#pragma unroll
      for (int k = 0; k < kWarpInner; ++k) {
        state.matrix_entry<kWrite>(matrix[n][k], first_inner() + k, first_column + column(n));
      }
    }
#pragma unroll
    for (int n = 0; n < kEntries; ++n) {
      if constexpr (kPass == Pass::forward) {
        const bool owned = owns_key_sum(n) && (!kWrite || first_column == 0);
        state.vector_entry<kWrite>(vector[n], first_inner() + 32 * n + warp.lane, owned);
      } else if constexpr (kOuterIsFeatures) {
        state.vector_entry<kWrite>(vector[n], first_column + column(n), warp.inner == 0);
      }
    }
  }

  DEVICE void run(const Stage& stage, const Scores&, Partials& partials) {
    float added[kEntries] = {};
#pragma unroll 2
    for (int row = 0; row < kChunk; ++row) step(stage, partials, row, added);
    // The vector only grows, so adding a chunk at a time loses far less to rounding.
#pragma unroll
    for (int n = 0; n < kEntries; ++n) vector[n] += added[n];
  }

 private:
  static constexpr int kColumns = kWarpOuter / 32;
  static constexpr int kEntries = kOuterIsFeatures ? kColumns : ceil_div(kWarpInner, 32);
  static constexpr int kRun = 16 / kElementBytes;

  const Warp warp;
  float matrix[kColumns][kWarpInner] = {};
  float vector[kEntries] = {};  // forward: the sum of b. dq and dk: of c, for dk times the offsets

  DEVICE int first_inner() const { return warp.inner * kWarpInner; }
  DEVICE int column(int n) const { return warp.outer * kWarpOuter + 32 * n + warp.lane; }
  DEVICE bool owns_key_sum(int n) const {
    return warp.outer == 0 && 32 * n + warp.lane < kWarpInner;
  }

  DEVICE void step(const Stage& stage, Partials& partials, int row, float (&added)[kEntries]) {
    float c[kColumns], out[kColumns] = {};
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      c[n] = at<Piece<1>>(stage.c + OuterTile::offset(row, column(n)))[0];
      if constexpr (kReversed) c[n] *= stage.weight[row];
      if constexpr (kOuterIsFeatures) {  // the denominator's share of dq and dk
        const float offset = warp.inner ? 0.f : stage.offset[row];
        added[n] += (kReversed ? offset : 1.f) * c[n];
        out[n] = (kReversed ? 1.f : offset) * (vector[n] + added[n]);
      }
    }
    update_and_read(out, c, stage, row);
    const float denominator = kPass == Pass::forward ? step_key_sum(stage, row, added) : 0.f;
    if constexpr (!kSumsOnly) {
      const float weight = kPass == Pass::dq ? stage.weight[row] : 1.f;
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        partials.values[warp.inner][row][Partials::place(column(n))] = weight * out[n];
      }
      if (kPass == Pass::forward && warp.lane == 0) {
        partials.denominators[row][warp.index] = denominator;
      }
    }
  }

  // state += b' x c, then out += a x state
  DEVICE void update_and_read(float (&out)[kColumns], const float (&c)[kColumns],
                              const Stage& stage, int row) {
#pragma unroll
    for (int k = 0; k < kWarpInner; k += kRun) {
      const unsigned place = InnerTile::offset(row, first_inner() + k);
      const auto b = at<Piece<kRun>>(stage.inner[kB] + place);
      const auto a = kSumsOnly ? Piece<kRun>{} : at<Piece<kRun>>(stage.inner[kA] + place);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
#pragma unroll
        for (int n = 0; n < kColumns; ++n) {
          matrix[n][k + i] += b[i] * c[n];
          out[n] += a[i] * matrix[n][k + i];
        }
      }
    }
  }

  // Returns this warp's part of the denominator.
  DEVICE float step_key_sum(const Stage& stage, int row, float (&added)[kEntries]) const {
    float denominator = 0.f;
#pragma unroll
    for (int n = 0; n < kEntries; ++n) {
      if (!owns_key_sum(n)) continue;
      const unsigned place = InnerTile::offset(row, first_inner() + 32 * n + warp.lane);
      added[n] += at<Piece<1>>(stage.inner[kB] + place)[0];
      denominator += at<Piece<1>>(stage.inner[kA] + place)[0] * (vector[n] + added[n]);
    }
    return kSumsOnly ? 0.f : sum_over_lanes<32>(denominator);
  }
};
