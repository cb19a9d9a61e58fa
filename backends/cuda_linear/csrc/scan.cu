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
// When the values have a mean, the offset cancels nearly all of a . b: what is left of dq is about
// sqrt(length) times smaller than either, and 16 bits of the output and the state are too few. So
// with kRepairable a second round of launches (kRepairs) follows dq. Where cancellation.cuh finds
// the need, the forward pass runs again for exact offsets, and then dq. They, and dk after them,
// read the state in several parts. Elsewhere the round's blocks return at once.
//
// A block's multiplier warps hold the state in registers, while its mover warps feed them through
// shared memory. With kSumsOnly the kernel only totals its segment, so that a later launch can
// scan all segments at once. nvrtc.py puts the constants before this text.
#include "arguments.cuh"
#include "fragments.cuh"

namespace first {
#include "pass.cuh"
}

// dk and dv read the same rows in the same order. As neighbours in one launch they run at the
// same time, so that one finds in L2 what the other has fetched.
#if PAIRED
namespace second {
#include "pass.cuh"
}
#endif

KERNEL(kLaunchThreads, 1) void linear_scan(const __grid_constant__ Arguments args) {
  const unsigned segment = blockIdx.x / kSegmentBlocks, block = blockIdx.x % kSegmentBlocks;
#if PAIRED
  if (block >= first::kColumnBlocks) return second::run(args, segment, block - first::kColumnBlocks);
#endif
  first::run(args, segment, block);
}
