// Cross entropy over the last axis, one threadgroup per row.

namespace xent {

static constant constexpr int SIMD_SIZE = 32;

// The elements that a thread holds at once.
static constant constexpr int BLOCK_N_READS = 16;
static constant constexpr int LOOPED_N_READS = 8;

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

// The number of elements by which a row starts past a 16 byte boundary. Rows
// are walked from index -skew, which aligns every read but the outer two.
template <typename T>
inline uint skew(const device T* row) {
  return uint(reinterpret_cast<ulong>(row) % 16 / sizeof(T));
}

// Whether the 16 bytes from `first` on are aligned and inside the row. Indices
// are unsigned, so those before the row wrap and fail as those after it do.
template <typename T>
inline bool is_wide(const device T* row, uint first, uint size) {
  constexpr uint WIDTH = 16 / sizeof(T);
  return first < size && first + WIDTH <= size && skew(row + first) == 0;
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

// Reads 16 bytes from `first` on. Elements outside the row are -inf.
template <typename T>
inline void
load(const device T* row, uint first, uint size, thread float* vals) {
  if (is_wide(row, first, size)) {
    load_wide(row + first, vals);
  } else {
    for (uint i = 0; i < 16 / sizeof(T); i++) {
      vals[i] = first + i < size ? float(row[first + i]) : -INFINITY;
    }
  }
}

// Writes what is inside the row of 16 bytes from `first` on.
template <typename T>
inline void
store(device T* row, uint first, uint size, const thread float* vals) {
  if (is_wide<T>(row, first, size)) {
    constexpr int PER_WORD = 4 / sizeof(T);
    uint4 words;
    words.x = pack<T>(vals);
    words.y = pack<T>(vals + PER_WORD);
    words.z = pack<T>(vals + 2 * PER_WORD);
    words.w = pack<T>(vals + 3 * PER_WORD);
    *reinterpret_cast<device uint4*>(row + first) = words;
  } else {
    for (uint i = 0; i < 16 / sizeof(T); i++) {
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

// The normalizer of every class but the target. Leaving the target out keeps
// the digits of a small loss.
template <typename T, bool LOOPED>
inline Normalizer other_classes(
    const device T* row,
    uint target,
    uint size,
    threadgroup float* scratch,
    Place p) {
  constexpr int N = LOOPED ? LOOPED_N_READS : BLOCK_N_READS;
  constexpr int WIDTH = 16 / sizeof(T);
  uint lead = skew(row);
  uint i = (p.simd_id * SIMD_SIZE + p.lane) * WIDTH;
  Normalizer n = empty_normalizer();
  do {
    float vals[N];
    MLX_MTL_PRAGMA_UNROLL
    for (int j = 0; j < N; j += WIDTH) {
      load(row, i - lead, size, vals + j);
      replace<WIDTH>(vals + j, target - (i - lead), -INFINITY);
      i += p.n_simds * SIMD_SIZE * WIDTH;
    }
    n = accumulate<N>(n, vals);
  } while (LOOPED && i < size + lead);
  return group_merge(n, scratch, p);
}

} // namespace xent

// Without LOOPED the threadgroup must cover the row and its skew at once.
template <typename T, bool LOOPED>
[[kernel]] void cross_entropy(
    const device T* logits,
    const device int* targets,
    device float* loss,
    constant int& axis_size,
    uint3 gid [[threadgroup_position_in_grid]],
    uint3 gsize [[threadgroups_per_grid]],
    uint simd_lane_id [[thread_index_in_simdgroup]],
    uint simd_group_id [[simdgroup_index_in_threadgroup]],
    uint simd_groups [[simdgroups_per_threadgroup]]) {
  threadgroup float scratch[2 * xent::SIMD_SIZE];
  xent::Place p = {simd_lane_id, simd_group_id, simd_groups};

  size_t row = gid.z * size_t(gsize.y) + gid.y;
  uint size = axis_size;
  logits += row * size;
  uint target = xent::wrap_target(targets[row], size);
  float score = xent::target_score(logits, target, size);
  auto n = xent::other_classes<T, LOOPED>(logits, target, size, scratch, p);

  if (simd_group_id == 0 && simd_lane_id == 0) {
    // Subtract first: added to a large maxval the log would be rounded away.
    float odds = (n.maxval - score) + precise::log(n.sum);
    loss[row] = xent::logaddexp(odds, 0.0f);
  }
}

// grad may be the same buffer as logits.
template <typename T, bool LOOPED>
[[kernel]] void cross_entropy_vjp(
    const device T* logits,
    const device int* targets,
    const device float* loss,
    const device float* cotangent,
    device T* grad,
    constant int& axis_size,
    constant int& cotangent_stride,
    uint3 gid [[threadgroup_position_in_grid]],
    uint3 gsize [[threadgroups_per_grid]],
    uint simd_lane_id [[thread_index_in_simdgroup]],
    uint simd_group_id [[simdgroup_index_in_threadgroup]],
    uint simd_groups [[simdgroups_per_threadgroup]]) {
  threadgroup float scratch[2 * xent::SIMD_SIZE];
  xent::Place p = {simd_lane_id, simd_group_id, simd_groups};

  size_t row = gid.z * size_t(gsize.y) + gid.y;
  uint size = axis_size;
  logits += row * size;
  grad += row * size;
  uint target = xent::wrap_target(targets[row], size);
  float row_loss = loss[row];
  float g = cotangent[row * cotangent_stride];

  // The softmax is exp((x - shift) - log_sum).
  float shift = xent::target_score(logits, target, size);
  float log_sum = row_loss;
  if (row_loss > xent::MAX_INVERTIBLE_LOSS) {
    // The target's share is below exp(-32), so the others make up the sum.
    auto n = xent::other_classes<T, LOOPED>(logits, target, size, scratch, p);
    shift = n.maxval;
    log_sum = precise::log(n.sum);
  }

  // expm1(-loss), which Metal lacks, keeps the digits that softmax - 1 loses.
  float t = precise::tanh(0.5f * row_loss);
  float target_grad = -2.0f * t / (1.0f + t) * g;

  // Every thread has to read the target's logit before it is overwritten.
  threadgroup_barrier(mem_flags::mem_device);

  constexpr int N = LOOPED ? xent::LOOPED_N_READS : xent::BLOCK_N_READS;
  constexpr int WIDTH = 16 / sizeof(T);
  uint lead = xent::skew(logits);
  uint i = (simd_group_id * xent::SIMD_SIZE + simd_lane_id) * WIDTH;
  do {
    MLX_MTL_PRAGMA_UNROLL
    for (int j = 0; j < N; j += WIDTH) {
      float vals[WIDTH];
      xent::load(logits, i - lead, size, vals);
      for (int k = 0; k < WIDTH; k++) {
        vals[k] = g * fast::exp((vals[k] - shift) - log_sum);
      }
      xent::replace<WIDTH>(vals, target - (i - lead), target_grad);
      xent::store(grad, i - lead, size, vals);
      i += simd_groups * xent::SIMD_SIZE * WIDTH;
    }
  } while (LOOPED && i < size + lead);
}
