// Causal linear attention, and each of its gradients, is one scan:
//
//   out[i] = a[i] x state[i],   state[i] = the sum over j <= i of b[j]' x c[j]
//
//   pass      a         b         c                  order     then
//   forward   f(q)      f(k)      v                  forwards  times weight
//   dq        grad_out  v         f(k)               forwards  times weight and f'(q)
//   dk        v         grad_out  f(q) * weight      reversed  times f'(k)
//   dv        f(k)      f(q)      grad_out * weight  reversed
//
// f is the feature map. A query's weight is 1 / (f(q) . the sum of f(k) + eps). In dq and dk, its
// offset, -(grad_out . out), is added to a . b: that is the denominator's gradient.
// Rows of a and b have kInner elements, rows of c and out have kOuter.
//
// A block's multiplier warps hold the state in registers, while its mover warps feed them through
// shared memory. With kSumsOnly the kernel only totals its segment, so that a later launch can
// scan all segments at once. compiler.py puts the constants before this text.
#include "mover.cuh"
#if TENSOR_CORES
#include "tensor_core.cuh"
#else
#include "recurrent.cuh"
#endif

DEVICE void multiply(const Arguments& args, const Work& work, Shared& shared, int warp) {
  Multiplier multiplier{Warp(warp)};
  multiplier.transfer<false>(work.state_before(args), work.first_column);
  block_barrier();
#pragma unroll 1
  for (unsigned chunk = 0; chunk < work.chunks; ++chunk) {
    multiplier.run(shared.stages[chunk % kStages], shared.partials[chunk % 2]);
    block_barrier();
  }
  const State after = work.state_after(args);
  if (after.matrix) multiplier.transfer<true>(after, work.first_column);
}

KERNEL(kThreads) void linear_scan(const __grid_constant__ Arguments args) {
  Shared& shared = at<Shared>(shared_memory());
  const Work work(args);
  if constexpr (kBlockInner > kInner) {  // nothing else writes the columns past kInner
    for (int i = 16 * threadIdx.x; i < sizeof(shared.stages); i += 16 * kThreads) {
      at<Piece<16 / kElementBytes>>(shared_memory() + i) = {};
    }
    block_barrier();
  }
  // The shuffle tells the compiler that whole warps take each branch.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < kMultiplierWarps) {
    multiply(args, work, shared, warp);
  } else {
    Mover(args, work, shared, threadIdx.x % kMovers).run();
  }
}
