// The warps that carry chunks into shared memory, prepare them there (feature map, mask, offsets,
// scores), and finish and store the outputs.

DEVICE float exponential(float x) {
  return kDtype == Dtype::float32 ? expf(x) : fast_exp2(x * 1.44269504f);
}

// Written so that NaN stays NaN.
DEVICE float feature(float x) {
  if constexpr (kMap == Map::elu) return x > 0.f ? x + 1.f : exponential(x);
  return x < 0.f ? 0.f : x;
}

DEVICE float feature_slope(float x) {
  if constexpr (kMap == Map::elu) return x > 0.f ? 1.f : exponential(x);
  return x > 0.f ? 1.f : 0.f;
}

template <int kCount>
DEVICE void copy(void* target, const void* source, bool valid) {
  using Data = Piece<kCount>;
  if constexpr (kHasAsyncCopy && Data::kBytes >= 4) {
    copy_async<Data::kBytes>(target, source, valid);
  } else {
    at<Data>(target) = valid ? at<Data>(source) : Data{};
  }
}

// Deals the pieces of a chunk's rows out to the movers, always in the same way.
template <int kWidth, int kVector>
struct Pieces {
  static constexpr int kCount = kVector;
  static constexpr int kPerRow = kWidth / kVector;
  static constexpr int kLanes = lanes_for(kPerRow);
  static constexpr int kRowStep = kMovers / kLanes;
  static constexpr int kRowPasses = ceil_div(kChunk, kRowStep);
  static constexpr int kColumnPasses = ceil_div(kPerRow, kLanes);
  static constexpr int kPerThread = kRowPasses * kColumnPasses;

  // Calls visit(index among this thread's pieces, row, column).
  template <typename Visit>
  static DEVICE void each(unsigned thread, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const unsigned row = thread / kLanes + i / kColumnPasses * kRowStep;
      const unsigned piece = thread % kLanes + i % kColumnPasses * kLanes;
      if ((kChunk % kRowStep == 0 || row < kChunk) && (kPerRow % kLanes == 0 || piece < kPerRow)) {
        visit(i, row, piece * kVector);
      }
    }
  }

  // Calls write(row, the sum of term(index, row, column) over the row's pieces), once for a row.
  template <typename Term, typename Write>
  static DEVICE void sum_rows(unsigned thread, Term term, Write write) {
    float sums[kRowPasses] = {};
    each(thread, [&](int i, unsigned row, unsigned column) {
      sums[i / kColumnPasses] += term(i, row, column);
    });
#pragma unroll
    for (int i = 0; i < kRowPasses; ++i) sums[i] = sum_over_lanes<kLanes>(sums[i]);
    each(thread, [&](int i, unsigned row, unsigned column) {
      if (i % kColumnPasses == 0 && column == 0) write(row, sums[i / kColumnPasses]);
    });
  }
};
using InnerPieces = Pieces<kInner, kInnerVector>;
using OuterPieces = Pieces<kBlockOuter, kOuterVector>;

class Mover {
 public:
  DEVICE Mover(const Arguments& args, const Work& work, Shared& shared, unsigned thread)
      : args(args), operands(args), work(work), shared(shared), thread(thread) {}

  // While the multipliers work on chunk n: n - 1 is stored, n + 1 prepared, later ones loaded.
  DEVICE void run() {
    for (int n = -kStages; n <= work.chunks; ++n) {
      if (exists(n + kStages - 1)) load(n + kStages - 1);
      commit_copies();
      if (!kSumsOnly && exists(n - 1)) kFindsOffsets ? store_offset_parts(n - 1) : store(n - 1);
      if (!kSumsOnly && exists(n)) prefetch_for_store(n);
      wait_for_copies<kStages - 2>();
      if (exists(n + 1)) prepare(n + 1);
      if (!kReversed && exists(n + 2)) prefetch_mask(n + 2);
      if (n >= -1 && n < work.chunks) barrier<0, kThreads>();
    }
  }

 private:
  static constexpr bool kMapsInner = kMap != Map::none && !kOuterIsFeatures;
  static constexpr bool kMapsOuter = kMap != Map::none && kOuterIsFeatures;
  static constexpr bool kHasGate = kMapsOuter || kFindsOffsets;
  static constexpr int kMaskWords = ceil_div(kChunk, 32);

  const Arguments& args;
  const Operands operands;
  const Work& work;
  Shared& shared;
  const unsigned thread;
  // Read from global memory one chunk before they are needed, which hides the latency.
  unsigned char keeps[kMaskWords];
  Piece<kOuterVector> gates[OuterPieces::kPerThread];

  DEVICE bool exists(int chunk) const { return chunk >= 0 && chunk < work.chunks; }
  DEVICE Stage& stage_of(unsigned chunk) const { return shared.stages[chunk % kStages]; }

  DEVICE bool has_column(unsigned column) const {
    return kOuter % kBlockOuter == 0 || work.first_column + column < kOuter;
  }

  // `a`, `gate` and `result` belong to one side, queries or keys; `b` and `c` to the other.
  DEVICE char* output_side(const Rows& rows, unsigned position, unsigned column) const {
    return work.row<!kReversed>(args, rows, position, column);
  }
  DEVICE char* summed_side(const Rows& rows, unsigned position, unsigned column) const {
    return work.row<kReversed>(args, rows, position, column);
  }

  DEVICE void load(int chunk) const {
    Stage& stage = stage_of(chunk);
    const unsigned first = work.first_position(chunk);
    InnerPieces::each(thread, [&](int, unsigned row, unsigned column) {
      const unsigned position = first + row, place = InnerTile::offset(row, column);
      copy<kInnerVector>(stage.inner[kB] + place, summed_side(operands.b, position, column),
                         position < work.end);
      if constexpr (!kSumsOnly) {
        copy<kInnerVector>(stage.inner[kA] + place, output_side(operands.a, position, column),
                           work.has_output(position));
      }
      if constexpr (kPass == Pass::dq && kNormalize && !kRepairs) {
        copy<kInnerVector>(stage.inner[kForwardOut] + place,
                           output_side(args.out, position, column), position < work.end);
      }
    });
    OuterPieces::each(thread, [&](int, unsigned row, unsigned column) {
      copy<kOuterVector>(stage.c + OuterTile::offset(row, column),
                         summed_side(operands.c, first + row, work.first_column + column),
                         first + row < work.end && has_column(column));
      if (kHasGate && !kSumsOnly && work.has_output(first + row) && has_column(column)) {
        prefetch_to_l2(output_side(operands.gate, first + row, work.first_column + column));
      }
    });
    if (kPass != Pass::forward && thread < kChunk) {
      constexpr int kFloat = 4 / kElementBytes;
      const unsigned position = first + thread;
      const bool valid = position < work.end;
      copy<kFloat>(&stage.weight[thread], work.row<true>(args, args.weight, position), valid);
      if constexpr (kPass == Pass::dk) {
        copy<kFloat>(&stage.offset[thread], work.row<true>(args, args.offset, position), valid);
      }
    }
  }

  DEVICE void prefetch_mask(int chunk) {
    if constexpr (kMasked) {
#pragma unroll
      for (int i = 0; i < kMaskWords; ++i) {
        const unsigned position = work.first_position(chunk) + 32 * i + thread % 32;
        keeps[i] = position < work.end ? *work.row<false>(args, args.keep, position) : 0;
      }
    }
  }

  // Bit r says whether the mask keeps the key of row r, in the chunk that was prefetched last.
  DEVICE unsigned long long kept_rows() const {
    if constexpr (!kMasked) return ~0ull;
    unsigned long long bits = 0;
#pragma unroll
    for (int i = 0; i < kMaskWords; ++i) {
      bits |= static_cast<unsigned long long>(__ballot_sync(kAllLanes, keeps[i])) << 32 * i;
    }
    return bits;
  }

  // Each thread rewrites only the pieces that it copied itself, so this needs no barrier.
  template <typename Layout, typename Deal, bool kMaps, bool kHides>
  DEVICE void rewrite(char* tile, unsigned rows, unsigned long long kept) const {
    if constexpr (kMaps || kHides) {
      Deal::each(thread, [&](int, unsigned row, unsigned column) {
        using Data = Piece<Deal::kCount>;
        Data& piece = at<Data>(tile + Layout::offset(row, column));
        if (row >= rows || (kHides && !(kept >> row & 1))) {
          piece = Data{};
        } else if constexpr (kMaps) {
          const Data input = piece;
          float values[Deal::kCount];
#pragma unroll
          for (int i = 0; i < Deal::kCount; ++i) values[i] = feature(input[i]);
          piece = Data::from(values);
        }
      });
    }
  }

  DEVICE void prepare(int chunk) const {
    constexpr bool kHides = kMasked && !kReversed;
    Stage& stage = stage_of(chunk);
    const unsigned rows = work.end - work.first_position(chunk);
    const unsigned long long kept = kHides ? kept_rows() : 0;
    rewrite<InnerTile, InnerPieces, kMapsInner && !kSumsOnly, false>(stage.inner[kA], kChunk, kept);
    rewrite<InnerTile, InnerPieces, kMapsInner, kHides>(stage.inner[kB], rows, kept);
    rewrite<OuterTile, OuterPieces, kMapsOuter, kHides>(stage.c, rows, kept);
    if constexpr (kPass == Pass::dq) find_offsets(stage, work.first_position(chunk));
#if TENSOR_CORES
    if constexpr (!kSumsOnly) {
      barrier<1, kMovers>();
#pragma unroll 1
      for (int step = thread / 32; step < kChunk / 16; step += kMoverWarps) {
        write_scores(shared.scores[chunk & 1], stage, step);
      }
    }
#endif
  }

  // -(grad_out . out), for this pass and for dk.
  DEVICE void find_offsets(Stage& stage, unsigned first) const {
    InnerPieces::sum_rows(thread, [&](int, unsigned row, unsigned column) {
      if constexpr (kRepairs) {  // a row has at least as many pieces as parts
        const unsigned part = column / kInnerVector;
        const bool valid = first + row < work.end && part < args.offset_parts.width;
        return valid ? at<float>(output_side(args.offset_parts, first + row, 0) + 4 * part) : 0.f;
      }
      const unsigned place = InnerTile::offset(row, column);
      const auto grad_out = at<Piece<kInnerVector>>(stage.inner[kA] + place);
      const auto out = at<Piece<kInnerVector>>(stage.inner[kForwardOut] + place);
      return kNormalize ? grad_out.minus_dot(out) : 0.f;
    }, [&](unsigned row, float offset) {
      stage.offset[row] = offset;
      if (work.first_column == 0 && first + row < work.end) {
        at<float>(output_side(args.offset, first + row, 0)) = offset;
      }
    });
  }

  DEVICE void prefetch_for_store(int chunk) {
    if constexpr (kReversed) prefetch_mask(chunk);
    if constexpr (kHasGate) {
      OuterPieces::each(thread, [&](int i, unsigned row, unsigned column) {
        const unsigned position = work.first_position(chunk) + row;
        const char* source = output_side(operands.gate, position, work.first_column + column);
        const bool valid = work.has_output(position) && has_column(column);
        gates[i] = valid ? at<Piece<kOuterVector>>(source) : Piece<kOuterVector>{};
      });
    }
  }

  static DEVICE void sum_partials(float (&values)[kOuterVector], const Partials& partials,
                                  unsigned row, unsigned column) {
    constexpr int kRun = kOuterVector < 4 ? kOuterVector : 4;
    struct alignas(4 * kRun) Run { float values[kRun]; };
#pragma unroll
    for (int warp = 0; warp < kInnerWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < kOuterVector; i += kRun) {
        const Run run = at<Run>(&partials.values[warp][row][Partials::place(column + i)]);
#pragma unroll
        for (int j = 0; j < kRun; ++j) {
          values[i + j] = warp ? values[i + j] + run.values[j] : run.values[j];
        }
      }
    }
  }

  // With no key to attend and eps = 0, a row gives zeros and has no gradient.
  DEVICE float inverse_denominator(const Partials& partials, unsigned row) const {
    float denominator = args.eps;
#pragma unroll
    for (int warp = 0; warp < kMultiplierWarps; ++warp) {
      denominator += partials.denominators[row][warp];
    }
    return denominator == 0.f ? 0.f : __fdividef(1.f, denominator);
  }

  // This block's columns of -(grad_out . out), with the output still in float32.
  DEVICE void store_offset_parts(int chunk) const {
    const Partials& partials = shared.partials[chunk & 1];
    OuterPieces::sum_rows(thread, [&](int i, unsigned row, unsigned column) {
      float values[kOuterVector];
      sum_partials(values, partials, row, column);
      return gates[i].minus_dot(values);
    }, [&](unsigned row, float sum) {
      const unsigned position = work.first_position(chunk) + row;
      char* part = output_side(args.offset_parts, position, 0) + 4 * work.column_block;
      if (position < work.end) at<float>(part) = sum * inverse_denominator(partials, row);
    });
  }

  DEVICE void store(int chunk) const {
    const Partials& partials = shared.partials[chunk & 1];
    const unsigned long long kept = kReversed ? kept_rows() : ~0ull;
    OuterPieces::each(thread, [&](int i, unsigned row, unsigned column) {
      const unsigned position = work.first_position(chunk) + row;
      float values[kOuterVector];
      sum_partials(values, partials, row, column);
      const float weight = kDivides ? inverse_denominator(partials, row) : 1.f;
#pragma unroll
      for (int j = 0; j < kOuterVector; ++j) {
        values[j] *= kMapsOuter ? feature_slope(gates[i][j]) : weight;
        if (kReversed && kMasked && !(kept >> row & 1)) values[j] = 0.f;
      }
      const bool valid = work.has_output(position) && has_column(column);
      char* target = output_side(operands.result, position, work.first_column + column);
      if (valid) at<Piece<kOuterVector>>(target) = Piece<kOuterVector>::from(values);
      if (kPass == Pass::forward && valid && work.first_column + column == 0 && args.weight.data) {
        at<float>(output_side(args.weight, position, 0)) = weight;
      }
    });
  }
};
