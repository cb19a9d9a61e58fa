// What the sixteen rows of one step see of each other: the lower triangle of a x b'. A mover warp
// forms it once, and leaves it in shared memory as a left-hand operand for every multiplier.

DEVICE void write_scores(Scores& scores, const Stage& stage, int step) {
  const int lane = threadIdx.x % 32, group = lane / 4, pair = lane % 4 * 2, first_row = 16 * step;
  float sums[2][2][4] = {};  // even and odd slices apart, which halves the wait for the last
  if constexpr (kOuterIsFeatures) {  // the query's offset joins each of its scores
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int query = kReversed ? i / 4 * 8 + pair + i % 2 : i % 4 / 2 * 8 + group;
      sums[0][i / 4][i % 4] = stage.offset[first_row + query];
    }
  }
#pragma unroll
  for (int k = 0; k < ceil_div(kInner, 16); ++k) {
    unsigned a[4], b[4];
    load_matrices(a, down<InnerTile>(stage.inner[kA], first_row, 16 * k));
    load_matrices(b, across<InnerTile>(stage.inner[kB], first_row, 16 * k));
    mma(sums[k % 2][0], a, b[0], b[1]);
    mma(sums[k % 2][1], a, b[2], b[3]);
  }
  const auto quarter = [&](int n, int i, int last_column) {
    const auto score = [&](int j) {
      const float weight = kReversed ? stage.weight[first_row + 8 * n + pair + j] : 1.f;
      return pair + j <= last_column ? weight * (sums[0][n][i + j] + sums[1][n][i + j]) : 0.f;
    };
    return Wide::round(score(0), score(1));
  };
  const Wide upper = quarter(0, 0, group), left = quarter(0, 2, 7), lower = quarter(1, 2, group);
  scores.words[step][0][lane] = {upper.first, left.first, 0, lower.first};
  if (Wide::kTf32) scores.words[step][1][lane] = {upper.second, left.second, 0, lower.second};
}

DEVICE void read_scores(Wide (&operand)[4], const Scores& scores, int step) {
  const Scores::Words first = scores.words[step][0][threadIdx.x % 32];
  const Scores::Words second = scores.words[step][Wide::kTf32][threadIdx.x % 32];
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = {first.quarters[i], second.quarters[i]};
}
