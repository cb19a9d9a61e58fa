// Whether the first dq pass lost too much to rounding, judged from what it wrote.
//
// A query's dq is a difference. Rounding the output and the state to 16 bits puts an error into it
// that is in proportion to the norm of grad_out * out. The measure is that norm over the sum of
// |f(q) * the gradient of f(q)|, so no tensor's scale matters. Values without a mean give about 2
// at any length, and 4 is an error of about the dtype's epsilon. dk cancels less than dq does.
constexpr float kMostCancellation = 4.f;

// The measure's square less the limit's, for the last row before `end` that has a gradient.
DEVICE float excess_cancellation(const Arguments& args, const Work& work, int begin, int end) {
  const int lane = threadIdx.x % 32;
  const auto offset = [&](int row) { return at<float>(work.row<true>(args, args.offset, row)); };
  unsigned live = 0;
  for (; end > begin; end -= 32) {
    live = __ballot_sync(kAllLanes, end - lane > begin && offset(end - lane - 1) != 0.f);
    if (live) break;
  }
  if (!live) return 0.f;
  const int row = end - __ffs(live);
  const auto element = [&](const Rows& rows, int column, int width) {
    return column < width ? at<Piece<1>>(work.row<true>(args, rows, row, column))[0] : 0.f;
  };
  float kept = 0.f, squares = 0.f, products[ceil_div(kOuter, 32)];
#pragma unroll
  for (int i = 0; i < ceil_div(kOuter, 32); ++i) {
    const int column = 32 * i + lane;
    products[i] = element(args.grad_out, column, kOuter) * element(args.out, column, kOuter);
  }
#pragma unroll
  for (int i = 0; i < ceil_div(kInner, 32); ++i) {
    const float q = element(args.query, 32 * i + lane, kInner);
    const float over_slope = kMap == Map::elu ? fmaxf(q, 0.f) + 1.f : q;  // f(q) / f'(q)
    kept += fabsf(over_slope * element(args.grad_query, 32 * i + lane, kInner));
  }
  kept = sum_over_lanes<32>(kept);
#pragma unroll
  for (const float product : products) squares += (product / kept) * (product / kept);
  return sum_over_lanes<32>(squares) - kMostCancellation * kMostCancellation;
}

// Outputs are running means, so a row for each warp stands for the segment.
DEVICE bool segment_cancels(const Arguments& args, const Work& work, int warp) {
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
  return !(total <= 0.f);
}

// Whether a block of the second round has work. The round's first pass decides.
DEVICE bool needs_repair(const Arguments& args, const Work& work, unsigned segment_index, int warp) {
  bool& verdict = at<bool>(args.cancels.data + segment_index);
  if constexpr (!kFindsOffsets) return verdict;
  const bool cancels = segment_cancels(args, work, warp);
  if (threadIdx.x == 0 && work.first_column == 0) verdict = cancels;
  return cancels;
}

// Whether the tensor cores must keep float32's precision.
DEVICE bool is_exact(const Arguments& args, const Work& work) {
  if constexpr (!TENSOR_CORES || !kRepairable) return false;
  if constexpr (kRepairs || kSumsOnly) return true;  // one set of sums serves both rounds
  if constexpr (kPass != Pass::dk) return false;
  const char* verdicts = args.cancels.row(work.batch, work.head, 0, 0);
  bool any = args.initial_matrix;  // nothing is known of a later call's queries
  for (int i = threadIdx.x % 32; i < args.cancels.width; i += 32) any |= verdicts[i];
  return __ballot_sync(kAllLanes, any);
}
