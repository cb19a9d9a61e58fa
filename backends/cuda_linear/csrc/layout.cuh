// What one block of scan.cu works on, and where that lies in global and shared memory.

// The forward pass and dq run along the sequence; dk and dv run against it.
constexpr bool kReversed = kPass == Pass::dk || kPass == Pass::dv;
// The state is (features, values). In dq and dk, `inner` counts values and `outer` features.
constexpr bool kOuterIsFeatures = kPass == Pass::dq || kPass == Pass::dk;
constexpr bool kDivides = kPass == Pass::forward && kNormalize && !kSumsOnly;
constexpr bool kFindsOffsets = kPass == Pass::forward && kRepairs;
// A reversed scan serves a whole group of query heads: they take turns, token by token.
constexpr int kInterleave = kReversed ? kGroup : 1;

constexpr int kMultiplierWarps = kInnerWarps * kOuterWarps;
constexpr int kMovers = 32 * kMoverWarps;
constexpr int kThreads = 32 * kMultiplierWarps + kMovers;
constexpr int kBlockInner = kInnerWarps * kWarpInner;
constexpr int kBlockOuter = kOuterWarps * kWarpOuter;
constexpr int kColumnBlocks = ceil_div(kOuter, kBlockOuter);
constexpr int kStateSize = (kInner * kOuter) + (kOuterIsFeatures ? kOuter : kInner);

template <typename T>
DEVICE const T& by_pass(const T& forward, const T& dq, const T& dk, const T& dv) {
  return kPass == Pass::forward ? forward : kPass == Pass::dq ? dq : kPass == Pass::dk ? dk : dv;
}

// The tensors that play each part in this pass.
struct Operands {
  const Rows &a, &b, &c, &result;
  const Rows& gate;  // it multiplies the result: grad_out as it is, an input by its slope

  DEVICE explicit Operands(const Arguments& x)
      : a(by_pass(x.query, x.grad_out, x.value, x.key)),
        b(by_pass(x.key, x.value, x.grad_out, x.query)),
        c(by_pass(x.value, x.key, x.query, x.grad_out)),
        result(by_pass(x.out, x.grad_query, x.grad_key, x.grad_value)),
        gate(by_pass(x.grad_out, x.query, x.key, x.key)) {}
};

// Entries past its edges read as zeros and ignore writes.
struct State {
  float *matrix, *vector;

  static DEVICE int index(int inner, int outer) {
    return kOuterIsFeatures ? outer * kInner + inner : inner * kOuter + outer;
  }
  template <bool kWrite>
  static DEVICE void transfer(float& value, float* base, int index, bool valid) {
    if constexpr (kWrite) {
      if (valid) base[index] = value;
    } else {
      value = valid ? base[index] : 0.f;
    }
  }
  template <bool kWrite>
  DEVICE void matrix_entry(float& value, int inner, int outer) const {
    const bool has_inner = kBlockInner == kInner || inner < kInner;
    const bool has_outer = kOuter % kBlockOuter == 0 || outer < kOuter;
    transfer<kWrite>(value, matrix, index(inner, outer), has_inner && has_outer);
  }
  template <bool kWrite>
  DEVICE void vector_entry(float& value, int feature, bool owned) const {
    const int features = kOuterIsFeatures ? kOuter : kInner;
    transfer<kWrite>(value, vector, feature, owned && feature < features);
  }
};

// One block's share: kBlockOuter columns of one segment of one head.
struct Work {
  int batch, head, segment, column_block, first_column;
  int begin, end, chunks;  // in positions, which count the rows in the order of the scan

  DEVICE Work(const Arguments& args, unsigned index, unsigned block)
      : column_block(block), first_column(block * kBlockOuter) {
    segment = index % args.segments;
    index /= args.segments;
    head = index % args.heads;
    batch = index / args.heads;
    begin = segment * args.segment_length;
    end = min(begin + args.segment_length, args.length * kInterleave);
    chunks = ceil_div(end - begin, kChunk);
  }

  // A plain sum can run in any order. Backwards, it leaves in L2 the rows that the scan reads first.
  DEVICE int first_position(int chunk) const {
    return begin + (kSumsOnly ? chunks - 1 - chunk : chunk) * kChunk;
  }

  DEVICE int kv_head() const { return kReversed ? head : head / kGroup; }

  // The row of a tensor that has the keys' heads or (kByQuery) the queries'.
  template <bool kByQuery>
  DEVICE char* row(const Arguments& args, const Rows& rows, unsigned position,
                   unsigned column = 0) const {
    const unsigned bytes = column * kElementBytes;
    if constexpr (!kReversed) return rows.row(batch, kByQuery ? head : kv_head(), position, bytes);
    const unsigned token = args.length - 1 - position / kGroup;
    return rows.row(batch, kByQuery ? head * kGroup + position % kGroup : head, token, bytes);
  }

  // Of the rows that share a token, only the last has seen them all.
  DEVICE bool has_output(unsigned position) const {
    return position < end && position % kInterleave == kInterleave - 1;
  }

  DEVICE State state_before(const Arguments& args) const {
    if (segment == 0) return whole(args, args.initial_matrix, args.initial_vector);
    return kSumsOnly ? State{} : part(args, segment * args.parts_per_segment - 1);
  }

  DEVICE State state_after(const Arguments& args) const {
    if constexpr (kSumsOnly) return part(args, segment);
    const bool writes = kPass == Pass::dk || (kPass == Pass::forward && head % kGroup == 0);
    return writes && segment == args.segments - 1
               ? whole(args, args.final_matrix, args.final_vector)
               : State{};
  }

 private:
  DEVICE long long state_index(const Arguments& args) const {
    return 1LL * batch * (kReversed ? args.heads : args.heads / kGroup) + kv_head();
  }
  DEVICE State whole(const Arguments& args, float* matrix, float* vector) const {
    if (!matrix) return {};
    const long long index = state_index(args);
    return {matrix + index * kInner * kOuter, vector + index * (kStateSize - kInner * kOuter)};
  }
  DEVICE State part(const Arguments& args, int part) const {
    float* matrix = args.sums + (state_index(args) * args.parts + part) * kStateSize;
    return {matrix, matrix + kInner * kOuter};
  }
};

// kChunk rows in shared memory. Eight rows' worth of any 16-byte column fall in different banks:
// by swizzling where rows are whole multiples of 128 bytes, else by padding.
template <int kWidth>
struct Tile {
  static constexpr int kRowBytes = kWidth * kElementBytes;
  static constexpr bool kSwizzled = TENSOR_CORES && kRowBytes % 128 == 0;
  static constexpr int kPitch = kRowBytes + (TENSOR_CORES && !kSwizzled ? 16 : 0);
  static constexpr int kBytes = kChunk * kPitch;

  static DEVICE unsigned offset(unsigned row, unsigned column) {
    const unsigned bytes = column * kElementBytes;
    return row * kPitch + (kSwizzled ? (bytes % 128 ^ row % 8 * 16) + bytes / 128 * 128 : bytes);
  }
};
using InnerTile = Tile<kBlockInner>;
using OuterTile = Tile<kBlockOuter>;

// One chunk of inputs. A sum needs only b of the inner tiles, and only dq needs the third.
constexpr int kInnerTiles = kSumsOnly ? 1 : kPass == Pass::dq ? 3 : 2;
constexpr int kB = 0, kA = 1 % kInnerTiles, kForwardOut = 2 % kInnerTiles;
struct Stage {
  char inner[kInnerTiles][InnerTile::kBytes];
  char c[OuterTile::kBytes];
  float weight[kChunk];
  float offset[kChunk];
};

// One chunk of what scores.cuh writes.
struct Scores {
  struct alignas(16) Words { unsigned quarters[4]; };
  Words words[ceil_div(kChunk, 16)][2][32];
};

// One chunk of outputs, still to be summed over the warps that share a row.
struct Partials {
  static constexpr int kPitch = kBlockOuter + 8;
  float values[kInnerWarps][kChunk][kPitch];
  float denominators[kChunk][kMultiplierWarps];

  // The first and the last four of every eight columns lie in separate halves of a row, so that
  // neither a tensor core's layout nor a thread that reads all eight meets a bank conflict.
  static DEVICE unsigned place(unsigned column) {
    return column / 8 * 4 + column % 4 + column / 4 % 2 * (kBlockOuter / 2 + 4);
  }
};

struct Shared {
  Stage stages[kStages];
  Scores scores[2];
  Partials partials[2];
};
static_assert((kSumsOnly ? kStages * sizeof(Stage) : sizeof(Shared)) == kSharedBytes,
              "tiling.py disagrees about shared memory");

// A multiplier warp's place in its block.
struct Warp {
  int index, lane, inner, outer;

  DEVICE explicit Warp(int warp)
      : index(warp), lane(threadIdx.x % 32), inner(warp / kOuterWarps), outer(warp % kOuterWarps) {}
};
