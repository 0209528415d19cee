// Cross entropy over the last axis, and its gradient. The two kernels are at
// the end of this file. A long row gets a threadgroup, and short rows share
// one: see threads_per_row.
//
// A block is the part of a row that its threads hold in their registers at
// once. That gives the same two variants as in logsumexp:
//
// - block:  The row is a single block. See accumulate_block and write_block.
// - looped: The row is several blocks. See accumulate_looped and write_looped.
//
// Both go through the loop, because a branch for the first costs registers.

namespace xent {

static constant constexpr int SIMD_SIZE = 32;

// A thread reads and writes vectors of 16 bytes, which hold this many elements.
template <typename T>
static constant constexpr int VEC_SIZE = 16 / sizeof(T);

// A thread has this many reads in flight at once, to hide their latency.
// BYTES_PER_THREAD in cross_entropy.cpp has to be 16 times this.
static constant constexpr int BLOCK_READS = 4;

// Above this the loss has too few fractional bits to recover the softmax from.
static constant constexpr float MAX_INVERTIBLE_LOSS = 32.0f;

///////////////////////////////////////////////////////////////////////////////
// Vector loads and stores
///////////////////////////////////////////////////////////////////////////////

template <typename T>
union Vector {
  uint4 words;
  T elements[VEC_SIZE<T>];
};

// The number of elements by which an address lies past a 16 byte boundary.
template <typename T>
inline uint misalignment(const device T* ptr) {
  return uint(reinterpret_cast<ulong>(ptr) % 16 / sizeof(T));
}

// src has to be aligned.
template <typename T>
inline uint4 load_vector(const device T* src) {
  return *reinterpret_cast<const device uint4*>(src);
}

template <typename T>
inline void unpack(uint4 words, thread float* vals) {
  Vector<T> packed = {words};
  MLX_MTL_PRAGMA_UNROLL
  for (int i = 0; i < VEC_SIZE<T>; i++) {
    vals[i] = float(packed.elements[i]);
  }
}

// dst may be misaligned, since the logits decide where a vector begins.
template <typename T>
inline void store_vector(device T* dst, const thread float* vals) {
  if (misalignment(dst) == 0) {
    Vector<T> packed = {};
    MLX_MTL_PRAGMA_UNROLL
    for (int i = 0; i < VEC_SIZE<T>; i++) {
      packed.elements[i] = T(vals[i]);
    }
    *reinterpret_cast<device uint4*>(dst) = packed.words;
  } else {
    for (int i = 0; i < VEC_SIZE<T>; i++) {
      dst[i] = T(vals[i]);
    }
  }
}

// Sets vals[index], if there is one, without moving vals out of registers.
template <int N>
inline void replace(thread float* vals, uint index, float val) {
  if (index < N) {
    for (uint i = 0; i < N; i++) {
      vals[i] = i == index ? val : vals[i];
    }
  }
}

///////////////////////////////////////////////////////////////////////////////
// Reductions over the threads of a row
///////////////////////////////////////////////////////////////////////////////

// A row that one simdgroup can hold gets a power of two of its lanes, and any
// other row gets the threadgroup. The kernels have no parameter for this
// number, so dispatch_rows in cross_entropy.cpp has to follow the same rule.
template <typename T>
inline uint threads_per_row(uint axis_size, uint lsize) {
  constexpr uint PER_THREAD = BLOCK_READS * VEC_SIZE<T>;
  if (axis_size > SIMD_SIZE * PER_THREAD) {
    return lsize;
  }
  uint n_threads = 1;
  while (n_threads * PER_THREAD < axis_size) {
    n_threads *= 2;
  }
  return n_threads;
}

// A thread's position among the threads of its row, and their number.
struct RowThreads {
  uint lid;
  uint size;
};

struct MaxOp {
  static float init() {
    return -INFINITY;
  }
  static float apply(float a, float b) {
    return max(a, b);
  }
  static float simd_reduce(float val) {
    return simd_max(val);
  }
};

struct SumOp {
  static float init() {
    return 0.0f;
  }
  static float apply(float a, float b) {
    return a + b;
  }
  static float simd_reduce(float val) {
    return simd_sum(val);
  }
};

// Gives every thread of a row the result. Each call needs its own SIMD_SIZE
// floats of scratch. As in scan.h, this relies on the order of the lanes: a
// thread's lane is its position in the threadgroup modulo SIMD_SIZE.
template <typename Op>
inline float
row_reduce(float val, threadgroup float* scratch, RowThreads threads) {
  if (threads.size > SIMD_SIZE) {
    uint lane = threads.lid % SIMD_SIZE;
    val = Op::simd_reduce(val);
    if (lane == 0) {
      scratch[threads.lid / SIMD_SIZE] = val;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    val = lane < threads.size / SIMD_SIZE ? float(scratch[lane]) : Op::init();
  }
  if (threads.size >= SIMD_SIZE) {
    return Op::simd_reduce(val);
  }
  for (ushort mask = 1; mask < threads.size; mask *= 2) {
    val = Op::apply(val, simd_shuffle_xor(val, mask));
  }
  return val;
}

///////////////////////////////////////////////////////////////////////////////
// Online softmax
///////////////////////////////////////////////////////////////////////////////

// The sum of exp(x - maxval) over some logits. maxval starts finite so that a
// run of -inf merges as empty. A NaN shows in the sum, whatever max does to it.
struct Normalizer {
  float maxval;
  float sum;
};

inline Normalizer empty_normalizer() {
  return {-FLT_MAX, 0.0f};
}

inline Normalizer rebase(Normalizer n, float maxval) {
  return {maxval, n.sum * fast::exp(n.maxval - maxval)};
}

template <int N>
inline float max_of(float maxval, const thread float* vals) {
  for (int i = 0; i < N; i++) {
    maxval = max(maxval, vals[i]);
  }
  return maxval;
}

// Adds N logits, but not vals[target]. With the target's term in the sum, a
// small loss would be the log of a number next to 1, and lose its digits.
template <int N>
inline Normalizer accumulate(Normalizer n, thread float* vals, uint target) {
  replace<N>(vals, target, -INFINITY);
  n = rebase(n, max_of<N>(n.maxval, vals));
  for (int i = 0; i < N; i++) {
    n.sum += fast::exp(vals[i] - n.maxval);
  }
  return n;
}

// Needs 2 * SIMD_SIZE floats of scratch.
inline Normalizer
merge(Normalizer n, threadgroup float* scratch, RowThreads threads) {
  n = rebase(n, row_reduce<MaxOp>(n.maxval, scratch, threads));
  n.sum = row_reduce<SumOp>(n.sum, scratch + SIMD_SIZE, threads);
  return n;
}

// The log1p of utils.h calls a bare log. In source compiled at run time that is
// the fast one, whose absolute error swamps a small loss.
inline float logaddexp(float a, float b) {
  float x = precise::exp(-abs(a - b));
  float xp1 = 1.0f + x;
  return max(a, b) + (xp1 == 1.0f ? x : x * (precise::log(xp1) / (xp1 - 1.0f)));
}

///////////////////////////////////////////////////////////////////////////////
// Reading a row
///////////////////////////////////////////////////////////////////////////////

// Says which elements of a row a thread reads. Those from `begin` to `end` are
// aligned and are read as vectors. The edges around them are read one by one.
template <typename T>
struct RowLoader {
  uint index; // of the row
  const device T* src;
  uint axis_size;
  uint target; // at least axis_size if it is out of range
  RowThreads threads;
  uint begin;
  uint end;
  uint n_edges;
  uint first; // where this thread's first vector begins
  uint stride; // from each of its vectors to the next
};

template <typename T>
inline RowLoader<T> make_loader(
    const device T* logits,
    const device int* targets,
    uint axis_size,
    uint gid,
    uint lid,
    uint lsize) {
  uint n_threads = threads_per_row<T>(axis_size, lsize);
  RowLoader<T> row = {};
  row.index = (gid * lsize + lid) / n_threads;
  row.src = logits + size_t(row.index) * axis_size;
  row.axis_size = axis_size;
  int target = targets[row.index];
  row.target = uint(target) + (target < 0 ? axis_size : 0u);
  row.threads = {lid % n_threads, n_threads};

  uint head = (VEC_SIZE<T> - misalignment(row.src)) % VEC_SIZE<T>;
  row.begin = min(head, axis_size);
  uint tail = (axis_size - row.begin) % VEC_SIZE<T>;
  row.end = axis_size - tail;
  row.n_edges = row.begin + tail;
  row.first = row.begin + row.threads.lid * VEC_SIZE<T>;
  row.stride = n_threads * VEC_SIZE<T>;
  return row;
}

template <typename T>
inline uint edge_column(RowLoader<T> row, uint edge) {
  return edge < row.begin ? edge : edge + (row.end - row.begin);
}

// NaN if the target is out of range, or if its logit is +inf, which leaves the
// row without a softmax.
template <typename T>
inline float target_logit(RowLoader<T> row) {
  float val = row.target < row.axis_size ? float(row.src[row.target]) : NAN;
  return val == INFINITY ? NAN : val;
}

// Reads a thread's vectors from column `first` on. They stay packed until they
// are used, so that no read waits for another.
template <typename T>
inline void load_block(RowLoader<T> row, uint first, thread uint4* block) {
  MLX_MTL_PRAGMA_UNROLL
  for (int r = 0; r < BLOCK_READS; r++) {
    uint col = first + r * row.stride;
    if (col < row.end) {
      block[r] = load_vector(row.src + col);
    }
  }
}

template <typename T>
inline Normalizer accumulate_block(Normalizer n, RowLoader<T> row, uint first) {
  uint4 block[BLOCK_READS] = {};
  load_block(row, first, block);
  MLX_MTL_PRAGMA_UNROLL
  for (int r = 0; r < BLOCK_READS; r++) {
    uint col = first + r * row.stride;
    if (col < row.end) {
      float vals[VEC_SIZE<T>];
      unpack<T>(block[r], vals);
      n = accumulate<VEC_SIZE<T>>(n, vals, row.target - col);
    }
  }
  return n;
}

// Returns the normalizer of all of this thread's elements.
template <typename T>
inline Normalizer accumulate_looped(RowLoader<T> row) {
  Normalizer n = empty_normalizer();
  for (uint col = row.first; col < row.end; col += BLOCK_READS * row.stride) {
    n = accumulate_block(n, row, col);
  }
  for (uint i = row.threads.lid; i < row.n_edges; i += row.threads.size) {
    uint col = edge_column(row, i);
    float val = float(row.src[col]);
    n = accumulate<1>(n, &val, row.target - col);
  }
  return n;
}

///////////////////////////////////////////////////////////////////////////////
// Writing a row's gradient
///////////////////////////////////////////////////////////////////////////////

// The gradient is scale * exp((x - shift) - log_sum), except at the target.
struct RowGradient {
  float scale;
  float shift;
  float log_sum;
  float at_target;
};

// Turns N logits into their gradient. `target` counts from the first of them.
template <int N>
inline void to_gradient(RowGradient g, thread float* vals, uint target) {
  for (int i = 0; i < N; i++) {
    vals[i] = g.scale * fast::exp((vals[i] - g.shift) - g.log_sum);
  }
  replace<N>(vals, target, g.at_target);
}

template <typename T>
inline void
write_block(device T* out, RowGradient g, RowLoader<T> row, uint first) {
  uint4 block[BLOCK_READS] = {};
  load_block(row, first, block);
  MLX_MTL_PRAGMA_UNROLL
  for (int r = 0; r < BLOCK_READS; r++) {
    uint col = first + r * row.stride;
    if (col < row.end) {
      float vals[VEC_SIZE<T>];
      unpack<T>(block[r], vals);
      to_gradient<VEC_SIZE<T>>(g, vals, row.target - col);
      store_vector(out + col, vals);
    }
  }
}

template <typename T>
inline void write_looped(device T* out, RowGradient g, RowLoader<T> row) {
  for (uint col = row.first; col < row.end; col += BLOCK_READS * row.stride) {
    write_block(out, g, row, col);
  }
  for (uint i = row.threads.lid; i < row.n_edges; i += row.threads.size) {
    uint col = edge_column(row, i);
    float val = float(row.src[col]);
    to_gradient<1>(g, &val, row.target - col);
    out[col] = T(val);
  }
}

} // namespace xent

// The unnamed template parameters and the two simd parameters are unused. They
// keep the signatures that MLX 0.32.3 and later instantiate. The VJP has no
// simd parameters, so both kernels take a thread's lane from lid.
template <typename T, typename = float, int = 4>
[[kernel]] void cross_entropy(
    const device T* logits,
    const device int* targets,
    device float* loss,
    constant int& axis_size,
    uint gid [[threadgroup_position_in_grid]],
    uint lid [[thread_position_in_threadgroup]],
    uint lsize [[threads_per_threadgroup]],
    uint simd_lane_id [[thread_index_in_simdgroup]],
    uint simd_group_id [[simdgroup_index_in_threadgroup]]) {
  (void)simd_lane_id;
  (void)simd_group_id;
  threadgroup float scratch[2 * xent::SIMD_SIZE];

  auto row = xent::make_loader(logits, targets, axis_size, gid, lid, lsize);
  auto n = xent::merge(xent::accumulate_looped(row), scratch, row.threads);

  if (row.threads.lid == 0) {
    // These are the odds against the target, and the loss is log(1 + odds).
    // Subtract first: added to a large maxval the log would be rounded away.
    float log_odds = (n.maxval - xent::target_logit(row)) + precise::log(n.sum);
    loss[row.index] = xent::logaddexp(log_odds, 0.0f);
  }
}

// grad may be the same buffer as logits.
template <typename T, typename = float, int = 4>
[[kernel]] void cross_entropy_vjp(
    const device T* logits,
    const device int* targets,
    const device float* loss,
    const device float* cotangent,
    device T* grad,
    constant int& axis_size,
    uint gid [[threadgroup_position_in_grid]],
    uint lid [[thread_position_in_threadgroup]],
    uint lsize [[threads_per_threadgroup]]) {
  threadgroup float scratch[2 * xent::SIMD_SIZE];

  auto row = xent::make_loader(logits, targets, axis_size, gid, lid, lsize);
  grad += size_t(row.index) * axis_size;

  // Taking the softmax as exp((x - x[target]) - loss) saves a pass.
  float row_loss = loss[row.index];
  xent::RowGradient g;
  g.scale = cotangent[row.index];
  g.shift = xent::target_logit(row);
  g.log_sum = row_loss;
  bool is_huge = row_loss > xent::MAX_INVERTIBLE_LOSS;
  if (simd_any(is_huge)) { // The rows of a simdgroup have to reduce together.
    // The target's term is below exp(-32), so the others make up the sum.
    auto n = xent::merge(xent::accumulate_looped(row), scratch, row.threads);
    g.shift = is_huge ? n.maxval : g.shift;
    g.log_sum = is_huge ? precise::log(n.sum) : g.log_sum;
  }

  // expm1(-loss), which Metal lacks, keeps the digits that softmax - 1 loses.
  float t = precise::tanh(0.5f * row_loss);
  g.at_target = -2.0f * t / (1.0f + t) * g.scale;

  // Every thread has to read the target's logit before it is overwritten.
  threadgroup_barrier(mem_flags::mem_device);
  xent::write_looped(grad, g, row);
}
