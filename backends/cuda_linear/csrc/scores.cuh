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

// The row of a step with the largest denominator, whose output is the best guess at the values'
// mean. -1 if no row has a weight.
DEVICE int heaviest_row(const Stage& stage, int first_row) {
  constexpr int kInfinity = 0x7f800000;
  const int row = threadIdx.x % 16, size = __float_as_uint(stage.weight[first_row + row]) << 1 >> 1;
  int least = size ? size / 16 * 16 + row : kInfinity;
#pragma unroll
  for (int distance = 8; distance > 0; distance /= 2) {
    least = min(least, __shfl_sync(kAllLanes, least, row ^ distance));
  }
  return least < kInfinity ? first_row + least % 16 : -1;
}

// For any centre, grad_out x state + offset * key sum
//   = grad_out x (state - centre' x key sum) + (offset + grad_out . centre) * key sum.
// With an output as the centre, both terms are as small as their sum, and can be rounded.
DEVICE void write_centre(Scores& scores, const Stage& stage, int step) {
  const int lane = threadIdx.x % 32, group = lane / 4, pair = lane % 4 * 2, first_row = 16 * step;
  const int row = heaviest_row(stage, first_row);
  float dots[4] = {};  // even columns take the centre's high part, and odd ones its low part
#pragma unroll
  for (int k = 0; k < kBlockInner / 16; ++k) {
    unsigned a[4], b[2];
    load_matrices(a, down<InnerTile>(stage.inner[kA], first_row, 16 * k));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = 16 * k + 8 * i + pair, place = InnerTile::offset(max(row, 0), column);
      const auto high = row < 0 ? Piece<2>{} : at<Piece<2>>(stage.inner[kForwardOut] + place);
      const auto lost = row < 0 ? Piece<2>{} : at<Piece<2>>(stage.inner[kForwardLow] + place);
      const auto low = Piece<2>::from({high.restored(0, lost) - high[0],
                                       high.restored(1, lost) - high[1]});
      b[i] = group % 2 ? low.words[0] : high.words[0];
      const Two centre = {high[0] + low[0], high[1] + low[1]};
      if (group == 0) at<Two>(scores.centred + Scores::centre(step) + column) = centre;
    }
    mma_apart(dots, a, b[0], b[1]);
  }
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const float offset = stage.offset[first_row + group + 4 * i] + dots[i] + dots[i + 1];
    if (pair == 0) scores.centred[Scores::offsets(step) + group + 4 * i] = offset;
  }
}

DEVICE void read_scores(Wide (&operand)[4], const Scores& scores, int step) {
  const Scores::Words first = scores.words[step][0][threadIdx.x % 32];
  const Scores::Words second = scores.words[step][Wide::kTf32][threadIdx.x % 32];
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = {first.quarters[i], second.quarters[i]};
}
