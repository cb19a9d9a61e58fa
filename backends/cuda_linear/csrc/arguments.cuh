// The one argument of scan.cu, the same for every pass.
#pragma once
#include <ptx.cuh>

// A (batch, heads, tokens, ...) tensor whose rows are contiguous. Strides are in bytes.
struct Rows {
  char* data;
  long long batch_stride, head_stride;
  unsigned token_stride;  // 32 bits make a row's address one instruction
  int width;              // the last dimension

  DEVICE char* row(int batch, int head, unsigned token, unsigned skipped_bytes) const {
    char* first = data + batch * batch_stride + head * head_stride + skipped_bytes;
    return first + 1ULL * token * token_stride;
  }
};

// Mirrored in scan.py.
struct Arguments {
  Rows query, key, grad_query, grad_key;
  Rows value, out, grad_value, grad_out;
  Rows weight;  // float, 1 / denominator: the forward pass writes it
  Rows offset;  // float, -(grad_out . out): the dq pass writes it
  Rows keep;    // bool, by key
  Rows cancels;       // bool, (batch, kv heads, group * the forward pass's segments)
  Rows offset_parts;  // float, an exact offset's share from each block of the forward pass
  float *initial_matrix, *initial_vector, *final_matrix, *final_vector;  // each may be null
  float* sums;  // (batch * kv heads, parts, the size of a state)
  int heads, length, segments, segment_length, parts, parts_per_segment;
  float eps;
};
