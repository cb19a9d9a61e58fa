// offset = -(grad_out . out) for every query: see scan.cu. Rows have kWidth elements.
#include "elements.cuh"

// Mirrored by OFFSET_ARGUMENTS in scan.py.
struct Arguments {
  Rows grad_out, out, offset;
  int heads, length, blocks_per_head;
};

KERNEL(kThreads) void linear_offsets(const __grid_constant__ Arguments args) {
  constexpr int kLanes = lanes_for(kWidth / kVector);
  const int head = blockIdx.x / args.blocks_per_head % args.heads;
  const int batch = blockIdx.x / args.blocks_per_head / args.heads;
  const int first = blockIdx.x % args.blocks_per_head * kBlockRows;
#pragma unroll 4
  for (int row = 0; row < kBlockRows; row += kThreads / kLanes) {
    const int token = first + row + threadIdx.x / kLanes;
    const bool valid = token - first < kBlockRows && token < args.length;
    float sum = 0.f;
#pragma unroll
    for (int start = 0; start < kWidth; start += kLanes * kVector) {
      const int column = start + threadIdx.x % kLanes * kVector;
      if (!valid || column >= kWidth) continue;
      const int bytes = column * kElementBytes;
      const auto x = at<Piece<kVector>>(args.grad_out.row(batch, head, token) + bytes);
      const auto y = at<Piece<kVector>>(args.out.row(batch, head, token) + bytes);
#pragma unroll
      for (int i = 0; i < kVector; ++i) sum -= x[i] * y[i];
    }
    sum = sum_over_lanes<kLanes>(sum);
    if (valid && threadIdx.x % kLanes == 0) at<float>(args.offset.row(batch, head, token)) = sum;
  }
}
