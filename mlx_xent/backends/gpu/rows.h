// Row statistics and gradients with every option, on the helpers of
// cross_entropy.h. interface.py defines the quantities, and launch.py the
// flags in capitals.

namespace xent {

static constant constexpr int ABSENT = -1;
static constant constexpr int IGNORED = -2;

// Reads that a thread has under way at once, to hide their latency.
static constant constexpr int READS_PER_STEP = 2;

///////////////////////////////////////////////////////////////////////////////
// Reading a row
///////////////////////////////////////////////////////////////////////////////

template <int NDIM, typename Shape, typename Strides>
inline int64_t row_offset(uint row, Shape shape, Strides strides) {
  int64_t offset = 0;
  for (int d = NDIM - 1; d > 0; d--) {
    offset += int64_t(row % uint(shape[d])) * strides[d];
    row /= uint(shape[d]);
  }
  return offset + int64_t(row) * strides[0];
}

template <typename T, typename P>
struct Row {
  const device T* logits;
  const device P* probabilities;
  const device float* class_weights;
  int64_t logits_stride;
  int64_t probabilities_stride;
  int64_t class_weights_stride;
  uint size;
  int label;
  float scale;
  float softcap;
  float keep;
  float uniform_share;
};

// The classes that LANES threads share, and this thread's place among them.
struct Part {
  uint begin;
  uint steps;
  uint lane;
};

static constant constexpr uint READ_SPACING = LANES * N_READS;

// Where a step's first read begins, counted from the aligned start of the row.
inline uint step_begin(Part part, uint step) {
  return part.begin + step * READS_PER_STEP * READ_SPACING +
      part.lane * N_READS;
}

template <typename T>
inline void load(
    const device T* row,
    int64_t stride,
    uint first,
    uint size,
    thread float* vals) {
  if (stride == 1) {
    load(row, first, size, vals);
    return;
  }
  for (uint i = 0; i < N_READS; i++) {
    vals[i] = first + i < size ? float(row[(first + i) * stride]) : -INFINITY;
  }
}

template <typename T>
inline void store(
    device T* row,
    int64_t stride,
    uint first,
    uint size,
    const thread float* vals) {
  if (stride == 1) {
    store(row, first, size, vals);
    return;
  }
  for (uint i = 0; i < N_READS; i++) {
    if (first + i < size) {
      row[(first + i) * stride] = T(vals[i]);
    }
  }
}

// fma rounds each product here. Contracted into a later z - max, it would not
// be 0 at the maximum.
template <typename T, typename P>
inline float transform(const thread Row<T, P>& row, float x) {
  float z = SCALED ? fma(row.scale, x, 0.0f) : x;
  if (CAPPED) {
    z = fma(row.softcap, precise::tanh(z * (1.0f / row.softcap)), 0.0f);
  }
  return z;
}

// dz/dx times val.
template <typename T, typename P>
inline float chain(const thread Row<T, P>& row, float z, float val) {
  if (CAPPED) {
    float inverse = 1.0f / row.softcap;
    val *= ((row.softcap - z) * inverse) * ((row.softcap + z) * inverse);
  }
  return SCALED ? val * row.scale : val;
}

// A step's reads. With no branch between them, they are issued together.
template <typename T, typename P>
inline void load_z(const thread Row<T, P>& row, uint first, thread float* z) {
  uint last = first + (READS_PER_STEP - 1) * READ_SPACING;
  if (row.logits_stride == 1 && first <= last && is_inside(last, row.size) &&
      skew(row.logits + first) == 0) {
    for (int r = 0; r < READS_PER_STEP; r++) {
      load_aligned(row.logits + first + r * READ_SPACING, z + r * N_READS);
    }
  } else {
    for (int r = 0; r < READS_PER_STEP; r++) {
      uint at = first + r * READ_SPACING;
      load(row.logits, row.logits_stride, at, row.size, z + r * N_READS);
    }
  }
  for (int i = 0; i < READS_PER_STEP * N_READS; i++) {
    z[i] = transform(row, z[i]);
  }
}

template <typename T, typename P>
inline void load_q(const thread Row<T, P>& row, uint first, thread float* q) {
  if (PROBABILITIES) {
    load(row.probabilities, row.probabilities_stride, first, row.size, q);
  }
  for (int i = 0; i < N_READS; i++) {
    q[i] = PROBABILITIES ? row.keep * q[i] + row.uniform_share
                         : row.uniform_share;
  }
  if (WEIGHTED) {
    float w[N_READS];
    load(row.class_weights, row.class_weights_stride, first, row.size, w);
    for (int i = 0; i < N_READS; i++) {
      q[i] *= w[i];
    }
  }
}

///////////////////////////////////////////////////////////////////////////////
// Statistics
///////////////////////////////////////////////////////////////////////////////

struct Statistics {
  float maxval;
  float log_sum;
  float score;
  float gap;
  float mass;
};

// total + weight * x, in which 0 * inf is 0.
inline float add_weighted(float total, float weight, float x) {
  return weight == 0.0f ? total : fma(weight, x, total);
}

inline float lanes_max(float val, threadgroup float* scratch, Place p) {
  if (LANES > SIMD_SIZE) {
    return group_max(val, scratch, p);
  }
  return LANES == SIMD_SIZE ? simd_max(val) : val;
}

inline float lanes_sum(float val, threadgroup float* scratch, Place p) {
  if (LANES > SIMD_SIZE) {
    return group_sum(val, scratch, p);
  }
  return LANES == SIMD_SIZE ? simd_sum(val) : val;
}

template <typename T, typename P>
inline float score(const thread Row<T, P>& row) {
  if (row.label < 0) {
    return row.label == ABSENT ? -INFINITY : row.label == IGNORED ? 0.0f : NAN;
  }
  float z = transform(row, float(row.logits[row.label * row.logits_stride]));
  return z == INFINITY ? NAN : z;
}

struct Sums {
  Normalizer n;
  float gap;
  float mass;
};

inline Sums rebase(Sums s, float maxval) {
  float gap = add_weighted(s.gap, s.mass, maxval - s.n.maxval);
  return {rebase(s.n, maxval), gap, s.mass};
}

// Adds one read, but for the target and what lies outside the row.
template <typename T, typename P>
inline Sums
accumulate(Sums s, const thread Row<T, P>& row, uint first, thread float* z) {
  float q[N_READS];
  load_q(row, first, q);
  uint target = uint(row.label);
  if (!is_inside(first, row.size) || target - first < N_READS) {
    for (uint i = 0; i < N_READS; i++) {
      bool left_out = first + i >= row.size || first + i == target;
      z[i] = left_out ? -INFINITY : z[i];
      q[i] = left_out ? 0.0f : q[i];
    }
  }
  Normalizer n = accumulate(s.n, z);
  if (!SPREAD) {
    return {n, 0.0f, 0.0f};
  }
  float gap = add_weighted(0.0f, s.mass, n.maxval - s.n.maxval);
  float mass = 0.0f;
  for (int i = 0; i < N_READS; i++) {
    gap = add_weighted(gap, q[i], n.maxval - z[i]);
    mass += q[i];
  }
  return {n, s.gap + gap, s.mass + mass};
}

// Needs 4 * SIMD_SIZE floats of scratch.
template <typename T, typename P>
inline Statistics statistics(
    const thread Row<T, P>& row,
    Part part,
    threadgroup float* scratch,
    Place p) {
  Sums s = {empty_normalizer(), 0.0f, 0.0f};
  float target_z = score(row);
  if (row.label < ABSENT) {
    return {s.n.maxval, -INFINITY, target_z, 0.0f, 0.0f};
  }

  uint lead = LANES > 1 ? skew(row.logits) : 0;
  for (uint step = 0; step < part.steps; step++) {
    uint begin = step_begin(part, step);
    if (begin >= row.size + lead) {
      break;
    }
    float z[READS_PER_STEP * N_READS];
    load_z(row, begin - lead, z);
    for (int r = 0; r < READS_PER_STEP; r++) {
      s = accumulate(s, row, begin - lead + r * READ_SPACING, z + r * N_READS);
    }
  }

  s = rebase(s, lanes_max(s.n.maxval, scratch, p));
  s.n.sum = lanes_sum(s.n.sum, scratch + SIMD_SIZE, p);
  if (SPREAD) {
    s.gap = lanes_sum(s.gap, scratch + 2 * SIMD_SIZE, p);
    s.mass = lanes_sum(s.mass, scratch + 3 * SIMD_SIZE, p);
  }
  return {s.n.maxval, precise::log(s.n.sum), target_z, s.gap, s.mass};
}

// Statistics are stored as (fields, parts, rows). `out` points to one part's.
inline void store_statistics(device float* out, size_t stride, Statistics s) {
  out[0] = s.maxval;
  out[stride] = s.log_sum;
  out[2 * stride] = s.score;
  if (SPREAD) {
    out[3 * stride] = s.gap;
    out[4 * stride] = s.mass;
  }
}

// Merges a row's parts. `in` points to the first, in any address space.
template <typename Pointer>
inline Statistics load_statistics(Pointer in, uint n_parts, size_t n_rows) {
  size_t stride = n_parts * n_rows;
  float maxval = -FLT_MAX;
  for (uint part = 0; part < n_parts; part++) {
    maxval = max(maxval, float(in[part * n_rows]));
  }
  float sum = 0.0f;
  Statistics all = {maxval, in[stride], in[2 * stride], 0.0f, 0.0f};
  for (uint part = 0; part < n_parts; part++) {
    size_t i = part * n_rows;
    Sums s = {{in[i], precise::exp(float(in[i + stride]))}, 0.0f, 0.0f};
    if (SPREAD) {
      s.gap = in[i + 3 * stride];
      s.mass = in[i + 4 * stride];
    }
    s = rebase(s, maxval);
    sum += s.n.sum;
    all.gap += s.gap;
    all.mass += s.mass;
  }
  if (n_parts > 1) {
    all.log_sum = precise::log(sum);
  }
  return all;
}

///////////////////////////////////////////////////////////////////////////////
// Gradient
///////////////////////////////////////////////////////////////////////////////

struct Coefficients {
  float nll;
  float spread;
  float lse_squared;
};

// BACKWARDS suits a row that was just read, whose end is still in the cache.
template <bool BACKWARDS, typename T, typename P>
inline void gradient(
    const thread Row<T, P>& row,
    Part part,
    Statistics s,
    Coefficients c,
    device T* out,
    int64_t out_stride) {
  float shift = max(s.maxval, s.score);
  float rest = precise::exp((s.maxval - shift) + s.log_sum);
  float own = precise::exp(s.score - shift);
  float total = rest + own;
  float lse = shift + precise::log(total);
  float pull = c.spread * s.mass + 2.0f * c.lse_squared * lse;
  float softmax_weight = (c.nll + pull) / total;
  // At the target, softmax - 1 is -rest / total, which does not cancel.
  float at_target = chain(row, s.score, (pull * own - c.nll * rest) / total);

  uint lead = LANES > 1 ? skew<T>(out) : 0;
  for (uint step = 0; step < part.steps; step++) {
    uint begin = step_begin(part, BACKWARDS ? part.steps - 1 - step : step);
    if (begin >= row.size + lead) {
      continue;
    }
    float z[READS_PER_STEP * N_READS];
    if (row.label >= ABSENT) {
      load_z(row, begin - lead, z);
    }
    for (int r = 0; r < READS_PER_STEP; r++) {
      uint first = begin - lead + r * READ_SPACING;
      float vals[N_READS];
      if (row.label < ABSENT) {
        for (int i = 0; i < N_READS; i++) {
          vals[i] = row.label == IGNORED ? 0.0f : NAN;
        }
      } else {
        float q[N_READS];
        load_q(row, first, q);
        for (int i = 0; i < N_READS; i++) {
          float at = z[r * N_READS + i];
          float val = softmax_weight * fast::exp(at - shift);
          vals[i] = chain(row, at, SPREAD ? val - c.spread * q[i] : val);
        }
        replace(vals, uint(row.label) - first, at_target);
      }
      store(out, out_stride, first, row.size, vals);
    }
  }
}

} // namespace xent
