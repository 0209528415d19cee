// Cross entropy over the last axis. A team of threads takes each row, and the
// shortest rows share a threadgroup. The block variant holds a whole row in its
// team's registers, and the looped one goes through it a block at a time.

namespace xent {

static constant constexpr int SIMD_SIZE = 32;

// The 16 byte reads that a thread has under way at once, to hide their latency.
static constant constexpr int BLOCK_READS = 4;

// The most classes for the block variant, as in logsumexp.
static constant constexpr int MAX_BLOCK_SIZE = 4096;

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

// The number of elements by which an address lies past a 16 byte boundary.
template <typename T>
inline uint skew(const device T* ptr) {
  return uint(reinterpret_cast<ulong>(ptr) % 16 / sizeof(T));
}

// Reads 16 aligned bytes.
template <typename T>
inline uint4 load_wide(const device T* src) {
  return *reinterpret_cast<const device uint4*>(src);
}

template <typename T>
inline void unpack_wide(uint4 words, thread float* vals) {
  constexpr int PER_WORD = 4 / sizeof(T);
  unpack<T>(words.x, vals);
  unpack<T>(words.y, vals + PER_WORD);
  unpack<T>(words.z, vals + 2 * PER_WORD);
  unpack<T>(words.w, vals + 3 * PER_WORD);
}

// Writes 16 bytes, aligned or not.
template <typename T>
inline void store_wide(device T* dst, const thread float* vals) {
  if (skew(dst) == 0) {
    constexpr int PER_WORD = 4 / sizeof(T);
    uint4 words;
    words.x = pack<T>(vals);
    words.y = pack<T>(vals + PER_WORD);
    words.z = pack<T>(vals + 2 * PER_WORD);
    words.w = pack<T>(vals + 3 * PER_WORD);
    *reinterpret_cast<device uint4*>(dst) = words;
  } else {
    for (uint i = 0; i < 16 / sizeof(T); i++) {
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
// Reductions
///////////////////////////////////////////////////////////////////////////////

// The threads that share a row: a power of two within a SIMD group, or a
// threadgroup of whole SIMD groups.
struct Team {
  uint id;
  uint size;
};

// Each of these needs its own SIMD_SIZE floats of scratch.
inline float team_max(float val, threadgroup float* scratch, Team t) {
  if (t.size > SIMD_SIZE) {
    uint lane = t.id % SIMD_SIZE;
    val = simd_max(val);
    if (lane == 0) {
      scratch[t.id / SIMD_SIZE] = val;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    val = lane < t.size / SIMD_SIZE ? float(scratch[lane]) : -INFINITY;
  }
  if (t.size >= SIMD_SIZE) {
    return simd_max(val);
  }
  for (ushort mask = 1; mask < t.size; mask *= 2) {
    val = max(val, simd_shuffle_xor(val, mask));
  }
  return val;
}

inline float team_sum(float val, threadgroup float* scratch, Team t) {
  if (t.size > SIMD_SIZE) {
    uint lane = t.id % SIMD_SIZE;
    val = simd_sum(val);
    if (lane == 0) {
      scratch[t.id / SIMD_SIZE] = val;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    val = lane < t.size / SIMD_SIZE ? float(scratch[lane]) : 0.0f;
  }
  if (t.size >= SIMD_SIZE) {
    return simd_sum(val);
  }
  for (ushort mask = 1; mask < t.size; mask *= 2) {
    val += simd_shuffle_xor(val, mask);
  }
  return val;
}

template <int N>
inline float max_of(float maxval, const thread float* vals) {
  for (int i = 0; i < N; i++) {
    maxval = max(maxval, vals[i]);
  }
  return maxval;
}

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
inline Normalizer accumulate(Normalizer n, const thread float* vals) {
  n = rebase(n, max_of<N>(n.maxval, vals));
  for (int i = 0; i < N; i++) {
    n.sum += fast::exp(vals[i] - n.maxval);
  }
  return n;
}

// Needs 2 * SIMD_SIZE floats of scratch.
inline Normalizer team_merge(Normalizer n, threadgroup float* scratch, Team t) {
  n = rebase(n, team_max(n.maxval, scratch, t));
  n.sum = team_sum(n.sum, scratch + SIMD_SIZE, t);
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

struct Task {
  uint row;
  Team team;
};

// A row that one SIMD group can hold gets as few of its lanes as do, and any
// other a threadgroup. The host code sizes the grid by the same rule.
template <typename T>
inline Task task_of(uint size, uint group, uint lid, uint lsize) {
  constexpr uint PER_THREAD = BLOCK_READS * 16 / sizeof(T);
  if (size > SIMD_SIZE * PER_THREAD) {
    return {group, {lid, lsize}};
  }
  uint shift = 0;
  while ((PER_THREAD << shift) < size) {
    shift++;
  }
  uint lanes = 1u << shift;
  return {(group * lsize + lid) >> shift, {lid & (lanes - 1), lanes}};
}

// A thread's elements of a row. The aligned part, from `begin` to `end`, is
// read 16 bytes at a time, and the edges around it one by one.
struct Share {
  Team team;
  uint target;
  uint begin;
  uint end;
  uint n_edges;
  uint first;
  uint stride;
};

template <typename T>
inline Share share_of(const device T* row, uint target, uint size, Team t) {
  constexpr uint WIDTH = 16 / sizeof(T);
  uint begin = min((WIDTH - skew(row)) % WIDTH, size);
  uint tail = (size - begin) % WIDTH;
  uint first = begin + t.id * WIDTH;
  return {t, target, begin, size - tail, begin + tail, first, t.size * WIDTH};
}

inline bool is_block(Share s, uint size) {
  return size <= min(BLOCK_READS * s.stride, uint(MAX_BLOCK_SIZE));
}

inline uint edge_class(Share s, uint edge) {
  return edge < s.begin ? edge : edge + (s.end - s.begin);
}

// A thread's reads from class `first` on. They stay packed until they are used,
// so that none waits for another.
struct Block {
  uint first;
  uint4 reads[BLOCK_READS];
};

template <typename T>
inline Block load_block(const device T* row, Share s, uint first) {
  Block b = {first, {}};
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < BLOCK_READS; j++) {
    uint i = first + j * s.stride;
    if (i < s.end) {
      b.reads[j] = load_wide(row + i);
    }
  }
  return b;
}

// The target is left out of the normalizer, to keep the digits of a small loss.
template <typename T>
inline Normalizer add_block(Normalizer n, Block b, Share s) {
  constexpr int WIDTH = 16 / sizeof(T);
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < BLOCK_READS; j++) {
    uint i = b.first + j * s.stride;
    if (i < s.end) {
      float vals[WIDTH];
      unpack_wide<T>(b.reads[j], vals);
      replace<WIDTH>(vals, s.target - i, -INFINITY);
      n = accumulate<WIDTH>(n, vals);
    }
  }
  return n;
}

template <typename T>
inline Normalizer add_edges(Normalizer n, const device T* row, Share s) {
  for (uint edge = s.team.id; edge < s.n_edges; edge += s.team.size) {
    uint i = edge_class(s, edge);
    float val = float(row[i]);
    replace<1>(&val, s.target - i, -INFINITY);
    n = accumulate<1>(n, &val);
  }
  return n;
}

template <typename T>
inline Normalizer add_looped(Normalizer n, const device T* row, Share s) {
  for (uint i = s.first; i < s.end; i += BLOCK_READS * s.stride) {
    n = add_block<T>(n, load_block(row, s, i), s);
  }
  return add_edges(n, row, s);
}

// A row's gradient: scale * exp((x - shift) - log_sum), but at the target.
struct RowGradient {
  float scale;
  float shift;
  float log_sum;
  float at_target;
};

// Turns N logits into their gradient. `target` counts from the first of them.
template <int N>
inline void to_gradient(RowGradient g, uint target, thread float* vals) {
  for (int i = 0; i < N; i++) {
    vals[i] = g.scale * fast::exp((vals[i] - g.shift) - g.log_sum);
  }
  replace<N>(vals, target, g.at_target);
}

template <typename T>
inline void write_block(device T* out, RowGradient g, Block b, Share s) {
  constexpr int WIDTH = 16 / sizeof(T);
  MLX_MTL_PRAGMA_UNROLL
  for (int j = 0; j < BLOCK_READS; j++) {
    uint i = b.first + j * s.stride;
    if (i < s.end) {
      float vals[WIDTH];
      unpack_wide<T>(b.reads[j], vals);
      to_gradient<WIDTH>(g, s.target - i, vals);
      store_wide(out + i, vals);
    }
  }
}

template <typename T>
inline void
write_edges(device T* out, RowGradient g, const device T* row, Share s) {
  for (uint edge = s.team.id; edge < s.n_edges; edge += s.team.size) {
    uint i = edge_class(s, edge);
    float val = float(row[i]);
    to_gradient<1>(g, s.target - i, &val);
    out[i] = T(val);
  }
}

} // namespace xent

// A threadgroup is a whole number of teams. An instantiation may name an
// accumulator and a number of reads, but they are always float and BLOCK_READS.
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

  uint size = axis_size;
  xent::Task task = xent::task_of<T>(size, gid, lid, lsize);
  logits += size_t(task.row) * size;
  uint target = xent::wrap_target(targets[task.row], size);
  xent::Share s = xent::share_of(logits, target, size, task.team);

  xent::Normalizer n = xent::empty_normalizer();
  if (xent::is_block(s, size)) {
    auto block = xent::load_block(logits, s, s.first);
    n = xent::add_block<T>(xent::add_edges(n, logits, s), block, s);
  } else {
    n = xent::add_looped(n, logits, s);
  }
  n = xent::team_merge(n, scratch, task.team);

  if (task.team.id == 0) {
    // Subtract first: added to a large maxval the log would be rounded away.
    float score = xent::target_score(logits, target, size);
    float odds = (n.maxval - score) + precise::log(n.sum);
    loss[task.row] = xent::logaddexp(odds, 0.0f);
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

  uint size = axis_size;
  xent::Task task = xent::task_of<T>(size, gid, lid, lsize);
  logits += size_t(task.row) * size;
  grad += size_t(task.row) * size;
  uint target = xent::wrap_target(targets[task.row], size);
  xent::Share s = xent::share_of(logits, target, size, task.team);

  // A short row is on its way while the target's logit is fetched.
  bool is_block = xent::is_block(s, size);
  xent::Block block = {};
  if (is_block) {
    block = xent::load_block(logits, s, s.first);
  }

  float row_loss = loss[task.row];
  xent::RowGradient g;
  g.scale = cotangent[task.row];
  g.shift = xent::target_score(logits, target, size);
  g.log_sum = row_loss;
  bool is_huge = row_loss > xent::MAX_INVERTIBLE_LOSS;
  if (simd_any(is_huge)) { // the teams of a SIMD group reduce together
    // The target's share is below exp(-32), so the others make up the sum.
    auto n = xent::add_looped(xent::empty_normalizer(), logits, s);
    n = xent::team_merge(n, scratch, task.team);
    g.shift = is_huge ? n.maxval : g.shift;
    g.log_sum = is_huge ? precise::log(n.sum) : g.log_sum;
  }

  // expm1(-loss), which Metal lacks, keeps the digits that softmax - 1 loses.
  float t = precise::tanh(0.5f * row_loss);
  g.at_target = -2.0f * t / (1.0f + t) * g.scale;

  // Every thread has to read the target's logit before it is overwritten.
  threadgroup_barrier(mem_flags::mem_device);

  if (is_block) {
    xent::write_block(grad, g, block, s);
  } else {
    for (uint i = s.first; i < s.end; i += xent::BLOCK_READS * s.stride) {
      xent::write_block(grad, g, xent::load_block(logits, s, i), s);
    }
  }
  xent::write_edges(grad, g, logits, s);
}
