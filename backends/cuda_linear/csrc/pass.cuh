// One pass of scan.cu. This file and those that it includes are compiled once for each pass of a
// launch, inside the namespace that holds its constants.
#include "layout.cuh"
#include "cancellation.cuh"
#if TENSOR_CORES
#include "scores.cuh"
#include "tensor_core.cuh"
#else
#include "recurrent.cuh"
#endif
#include "mover.cuh"

template <bool kExact>
DEVICE void multiply(const Arguments& args, const Work& work, Shared& shared, int warp) {
  Multiplier<kExact> multiplier{Warp(warp)};
  const State before = work.state_before(args);
  if (before.matrix) multiplier.template transfer<false>(before, work.first_column);
  barrier<0, kThreads>();
#pragma unroll 1
  for (unsigned chunk = 0, stage = 0; chunk < work.chunks; ++chunk) {
    multiplier.run(shared.stages[stage], shared.scores[chunk % 2], shared.partials[chunk % 2]);
    stage = stage == kStages - 1 ? 0 : stage + 1;
    barrier<0, kThreads>();
  }
  const State after = work.state_after(args);
  if (after.matrix) multiplier.template transfer<true>(after, work.first_column);
}

DEVICE void run(const Arguments& args, unsigned segment_index, unsigned column_block) {
  // The shuffle tells the compiler that whole warps take each branch.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp >= kThreads / 32) return;  // the launch's other pass needs more warps
  Shared& shared = at<Shared>(shared_memory());
  const Work work(args, segment_index, column_block);
  if (kRepairs && !needs_repair(args, work, segment_index, warp)) return;
  if constexpr (kBlockInner > kInner) {  // nothing else writes the columns past kInner
    for (int i = 16 * threadIdx.x; i < sizeof(shared.stages); i += 16 * kThreads) {
      at<Piece<16 / kElementBytes>>(shared_memory() + i) = {};
    }
    barrier<0, kThreads>();
  }
  if (warp < kMultiplierWarps) {
    if (is_exact(args, work)) return multiply<true>(args, work, shared, warp);
    multiply<false>(args, work, shared, warp);
  } else {
    Mover(args, work, shared, threadIdx.x % kMovers).run();
  }
}
