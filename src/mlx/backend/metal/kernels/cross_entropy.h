// Cross entropy over the last axis, one threadgroup per row.

namespace xent {

static constant constexpr int SIMD_SIZE = 32;

// The 16 byte reads that a thread has under way at once, to hide their latency.
static constant constexpr int IN_FLIGHT = 2;

// Above this the loss has too few fractional bits to recover the softmax from.
static constant constexpr float MAX_INVERTIBLE_LOSS = 32.0f;

///////////////////////////////////////////////////////////////////////////////
// Wide loads and stores
///////////////////////////////////////////////////////////////////////////////

template <typename T>
inline void unpack(uint word, thread float* vals) {
  vals[0] = float(as_type<T>(ushort(word)));
  vals[1] = float(as_type<T>(ushort(word >> 16)));
}

template <>
inline void unpack<float>(uint word, thread float* vals) {
  vals[0] = as_type<float>(word);
}

template <typename T>
inline uint pack(const thread float* vals) {
  return uint(as_type<ushort>(T(vals[0]))) |
      (uint(as_type<ushort>(T(vals[1]))) << 16);
}

template <>
inline uint pack<float>(const thread float* vals) {
  return as_type<uint>(vals[0]);
}

// The number of elements by which a row starts past a 16 byte boundary.
template <typename T>
inline uint skew(const device T* row) {
  return uint(reinterpret_cast<ulong>(row) % 16 / sizeof(T));
}

template <typename T>
inline void load_wide(const device T* src, thread float* vals) {
  constexpr int PER_WORD = 4 / sizeof(T);
  uint4 words = *reinterpret_cast<const device uint4*>(src);
  unpack<T>(words.x, vals);
  unpack<T>(words.y, vals + PER_WORD);
  unpack<T>(words.z, vals + 2 * PER_WORD);
  unpack<T>(words.w, vals + 3 * PER_WORD);
}

// Writes what is inside the row of 16 bytes from `first` on.
template <typename T>
inline void
store(device T* row, uint first, uint size, const thread float* vals) {
  constexpr uint WIDTH = 16 / sizeof(T);
  if (first < size && first + WIDTH <= size && skew(row + first) == 0) {
    constexpr int PER_WORD = 4 / sizeof(T);
    uint4 words;
    words.x = pack<T>(vals);
    words.y = pack<T>(vals + PER_WORD);
    words.z = pack<T>(vals + 2 * PER_WORD);
    words.w = pack<T>(vals + 3 * PER_WORD);
    *reinterpret_cast<device uint4*>(row + first) = words;
  } else {
    for (uint i = 0; i < WIDTH; i++) {
      if (first + i < size) {
        row[first + i] = T(vals[i]);
      }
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
// Reductions
///////////////////////////////////////////////////////////////////////////////

// A thread's place in a threadgroup of whole SIMD groups.
struct Place {
  uint lane;
  uint simd_id;
  uint n_simds;
};

// Each of these needs its own SIMD_SIZE floats of scratch.
inline float group_max(float val, threadgroup float* scratch, Place p) {
  val = simd_max(val);
  if (p.lane == 0) {
    scratch[p.simd_id] = val;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return simd_max(p.lane < p.n_simds ? float(scratch[p.lane]) : -INFINITY);
}

inline float group_sum(float val, threadgroup float* scratch, Place p) {
  val = simd_sum(val);
  if (p.lane == 0) {
    scratch[p.simd_id] = val;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return simd_sum(p.lane < p.n_simds ? float(scratch[p.lane]) : 0.0f);
}

// The sum of exp(x - maxval) over some logits. maxval starts finite so that a
// run of -inf merges as empty. A NaN, which max drops, shows in the sum.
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
inline Normalizer accumulate(Normalizer n, const thread float* vals) {
  float maxval = n.maxval;
  for (int i = 0; i < N; i++) {
    maxval = max(maxval, vals[i]);
  }
  n = rebase(n, maxval);
  for (int i = 0; i < N; i++) {
    n.sum += fast::exp(vals[i] - maxval);
  }
  return n;
}

// Needs 2 * SIMD_SIZE floats of scratch.
inline Normalizer
group_merge(Normalizer n, threadgroup float* scratch, Place p) {
  n = rebase(n, group_max(n.maxval, scratch, p));
  n.sum = group_sum(n.sum, scratch + SIMD_SIZE, p);
  return n;
}

///////////////////////////////////////////////////////////////////////////////
// Rows
///////////////////////////////////////////////////////////////////////////////

// The log1p of utils.h calls a bare log. In source compiled at run time that is
// the fast one, whose absolute error swamps a small loss.
inline float logaddexp(float a, float b) {
  float x = precise::exp(-abs(a - b));
  float xp1 = 1.0f + x;
  return max(a, b) + (xp1 == 1.0f ? x : x * (precise::log(xp1) / (xp1 - 1.0f)));
}

// Negative targets wrap. The result is at least `size` if out of range.
inline uint wrap_target(int target, uint size) {
  return uint(target) + (target < 0 ? size : 0u);
}

// The target's logit. NaN if there is none or if it is +inf, which has no
// softmax.
template <typename T>
inline float target_score(const device T* row, uint target, uint size) {
  float score = target < size ? float(row[target]) : NAN;
  return score == INFINITY ? NAN : score;
}

// A thread's elements of a row. The aligned part is read 16 bytes at a time.
// Fewer than SIMD_SIZE elements lie around it, and a thread takes at most one.
struct Share {
  uint first;
  uint stride;
  uint end;
  uint edge; // past the row if there is none
};

template <typename T>
inline Share share_of(const device T* row, uint size, Place p) {
  constexpr uint WIDTH = 16 / sizeof(T);
  uint id = p.simd_id * SIMD_SIZE + p.lane;
  uint begin = min((WIDTH - skew(row)) % WIDTH, size);
  uint end = size - (size - begin) % WIDTH;
  uint edge = id < begin ? id : end + (id - begin);
  return {begin + id * WIDTH, p.n_simds * SIMD_SIZE * WIDTH, end, edge};
}

// N reads, `stride` apart, with no branch between them so that they overlap.
template <int N, typename T>
inline void
load_reads(const device T* row, uint i, uint stride, thread float* vals) {
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < N; j++) {
    load_wide(row + (i + j * stride), vals + j * (16 / sizeof(T)));
  }
}

// Adds N reads, but for the target.
template <int N, typename T>
inline Normalizer
add_reads(Normalizer n, const device T* row, uint i, uint stride, uint target) {
  constexpr int WIDTH = 16 / sizeof(T);
  float vals[N * WIDTH];
  load_reads<N>(row, i, stride, vals);
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < N; j++) {
    replace<WIDTH>(vals + j * WIDTH, target - (i + j * stride), -INFINITY);
  }
  return accumulate<N * WIDTH>(n, vals);
}

// The normalizer of every class but the target. Leaving the target out keeps
// the digits of a small loss.
template <typename T>
inline Normalizer other_classes(
    const device T* row,
    uint target,
    uint size,
    threadgroup float* scratch,
    Place p) {
  Share s = share_of(row, size, p);
  float edge = -INFINITY;
  if (s.edge < size && s.edge != target) {
    edge = float(row[s.edge]);
  }
  Normalizer n = empty_normalizer();
  uint i = s.first;
  for (; i + (IN_FLIGHT - 1) * s.stride < s.end; i += IN_FLIGHT * s.stride) {
    n = add_reads<IN_FLIGHT>(n, row, i, s.stride, target);
  }
  for (; i < s.end; i += s.stride) {
    n = add_reads<1>(n, row, i, s.stride, target);
  }
  return group_merge(accumulate<1>(n, &edge), scratch, p);
}

// A row's gradient: scale * exp((x - shift) - log_sum), but at the target.
struct RowGradient {
  float scale;
  float shift;
  float log_sum;
  uint target;
  float at_target;
};

// Turns the N logits from class `first` on into their gradient.
template <int N>
inline void to_gradient(RowGradient g, uint first, thread float* vals) {
  for (int i = 0; i < N; i++) {
    vals[i] = g.scale * fast::exp((vals[i] - g.shift) - g.log_sum);
  }
  replace<N>(vals, g.target - first, g.at_target);
}

// Writes the gradient of N reads.
template <int N, typename T>
inline void write_reads(
    RowGradient g,
    const device T* row,
    device T* out,
    uint i,
    uint stride) {
  constexpr int WIDTH = 16 / sizeof(T);
  float vals[N * WIDTH];
  load_reads<N>(row, i, stride, vals);
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < N; j++) {
    to_gradient<WIDTH>(g, i + j * stride, vals + j * WIDTH);
    store(out + (i + j * stride), 0, WIDTH, vals + j * WIDTH);
  }
}

} // namespace xent

// Both kernels take any whole number of SIMD groups. An instantiation may name
// an accumulator and a number of reads, but they are always float and 16 bytes.
template <typename T, typename = float, int = 4>
[[kernel]] void cross_entropy(
    const device T* logits,
    const device int* targets,
    device float* loss,
    constant int& axis_size,
    uint row [[threadgroup_position_in_grid]],
    uint lid [[thread_position_in_threadgroup]],
    uint lsize [[threads_per_threadgroup]],
    uint simd_lane_id [[thread_index_in_simdgroup]],
    uint simd_group_id [[simdgroup_index_in_threadgroup]]) {
  threadgroup float scratch[2 * xent::SIMD_SIZE];
  xent::Place p = {simd_lane_id, simd_group_id, lsize / xent::SIMD_SIZE};

  uint size = axis_size;
  logits += size_t(row) * size;
  uint target = xent::wrap_target(targets[row], size);
  float score = xent::target_score(logits, target, size);
  auto n = xent::other_classes(logits, target, size, scratch, p);

  if (lid == 0) {
    // Subtract first: added to a large maxval the log would be rounded away.
    float odds = (n.maxval - score) + precise::log(n.sum);
    loss[row] = xent::logaddexp(odds, 0.0f);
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
    uint row [[threadgroup_position_in_grid]],
    uint lid [[thread_position_in_threadgroup]],
    uint lsize [[threads_per_threadgroup]]) {
  threadgroup float scratch[2 * xent::SIMD_SIZE];
  xent::Place p = {
      lid % xent::SIMD_SIZE, lid / xent::SIMD_SIZE, lsize / xent::SIMD_SIZE};

  uint size = axis_size;
  logits += size_t(row) * size;
  grad += size_t(row) * size;
  float row_loss = loss[row];

  xent::RowGradient g;
  g.scale = cotangent[row];
  g.target = xent::wrap_target(targets[row], size);
  g.shift = xent::target_score(logits, g.target, size);
  g.log_sum = row_loss;
  if (row_loss > xent::MAX_INVERTIBLE_LOSS) {
    // The target's share is below exp(-32), so the others make up the sum.
    auto n = xent::other_classes(logits, g.target, size, scratch, p);
    g.shift = n.maxval;
    g.log_sum = precise::log(n.sum);
  }

  // expm1(-loss), which Metal lacks, keeps the digits that softmax - 1 loses.
  float t = precise::tanh(0.5f * row_loss);
  g.at_target = -2.0f * t / (1.0f + t) * g.scale;

  // Every thread has to read the target's logit before it is overwritten.
  threadgroup_barrier(mem_flags::mem_device);

  constexpr int N = xent::IN_FLIGHT;
  xent::Share s = xent::share_of(logits, size, p);
  float edge = s.edge < size ? float(logits[s.edge]) : 0.0f;
  uint i = s.first;
  for (; i + (N - 1) * s.stride < s.end; i += N * s.stride) {
    xent::write_reads<N>(g, logits, grad, i, s.stride);
  }
  for (; i < s.end; i += s.stride) {
    xent::write_reads<1>(g, logits, grad, i, s.stride);
  }
  if (s.edge < size) {
    xent::to_gradient<1>(g, s.edge, &edge);
    grad[s.edge] = T(edge);
  }
}
