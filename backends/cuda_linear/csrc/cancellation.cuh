// Whether the first dq pass lost too much to rounding, judged from what it wrote.
//
// A query's dq is a difference. Rounding the output and the state to 16 bits puts an error into it
// that is in proportion to the norm of grad_out * out. The measure is that norm over the sum of
// |f(q) * the gradient of f(q)|, so no tensor's scale matters. Values without a mean give about 2
// at any length, and 3 is an error of about the dtype's epsilon. dk cancels less than dq does.
constexpr float kMostCancellation = 3.f;

// The measure's square less the limit's, for the last row before `end` that has a gradient.
DEVICE float excess_cancellation(const Arguments& args, const Work& work, int begin, int end) {
  const int lane = threadIdx.x % 32;
  const auto is_live = [&](int row) {
    return row >= begin && at<float>(work.row<true>(args, args.offset, row)) != 0.f;
  };
  unsigned live = 0;
  while (end > begin && !(live = __ballot_sync(kAllLanes, is_live(end - 1 - lane)))) end -= 32;
  if (!live) return 0.f;
  const auto element = [&](const Rows& rows, int column, int width) {
    const char* address = work.row<true>(args, rows, end - __ffs(live), column + lane);
    return column + lane < width ? at<Piece<1>>(address)[0] : 0.f;
  };
  float kept = 0.f, squares = 0.f;
#pragma unroll
  for (int i = 0; i < kInner; i += 32) {
    const float q = element(args.query, i, kInner);
    const float over_slope = kMap == Map::elu ? fmaxf(q, 0.f) + 1.f : q;  // f(q) / f'(q)
    kept += fabsf(over_slope * element(args.grad_query, i, kInner));
  }
  const float scale = __fdividef(1.f, sum_over_lanes<32>(kept));
#pragma unroll
  for (int i = 0; i < kOuter; i += 32) {
    const float term = element(args.grad_out, i, kOuter) * element(args.out, i, kOuter) * scale;
    squares += term * term;
  }
  return sum_over_lanes<32>(squares) - kMostCancellation * kMostCancellation;
}

// Whether a block of the second round has work. The round's first pass decides: outputs are
// running means, so a row for each warp stands for the segment.
DEVICE bool needs_repair(const Arguments& args, const Work& work, unsigned segment, int warp) {
  bool& verdict = at<bool>(args.cancels.data + segment);
  if constexpr (!kFindsOffsets) return verdict;
  constexpr int kWarps = kThreads / 32;
  const int rows = max(ceil_div(work.end - work.begin, kWarps), 16);
  const int begin = work.begin + warp * rows;
  const float excess = excess_cancellation(args, work, begin, min(begin + rows, work.end));
  float(&by_warp)[kWarps] = at<float[kWarps]>(shared_memory());
  if (threadIdx.x % 32 == 0) by_warp[warp] = excess;
  barrier<0, kThreads>();
  float total = 0.f;
  for (const float each : by_warp) total += each;
  barrier<0, kThreads>();
  if (threadIdx.x == 0 && work.first_column == 0) verdict = !(total <= 0.f);
  return !(total <= 0.f);
}

// Whether the tensor cores must keep float32's precision.
DEVICE bool is_exact(const Arguments& args, const Work& work) {
  if constexpr (!TENSOR_CORES || !kRepairable) return false;
  if constexpr (kPass != Pass::dk) return kRepairs || kSumsOnly;  // both rounds share the sums
  const char* verdicts = args.cancels.row(work.batch, work.head, 0, 0);
  bool any = args.initial_matrix;  // nothing is known of a later call's queries
  for (int i = threadIdx.x % 32; i < args.cancels.width; i += 32) any |= verdicts[i];
  return __ballot_sync(kAllLanes, any);
}
