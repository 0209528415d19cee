// Row statistics and gradients with every option, on the helpers of
// cross_entropy.h. interface.py defines the quantities, and launch.py the
// flags: SCALED, CAPPED, SPREAD, PROBABILITIES, WEIGHTED and LANES.

namespace xent {

static constant constexpr int ABSENT = -1;
static constant constexpr int IGNORED = -2;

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

inline uint first_class(Part part, uint step, uint lead) {
  return part.begin + (step * LANES + part.lane) * N_READS - lead;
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

template <typename T, typename P>
inline void load_z(const thread Row<T, P>& row, uint first, thread float* z) {
  load(row.logits, row.logits_stride, first, row.size, z);
  for (int i = 0; i < N_READS; i++) {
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

// Needs 4 * SIMD_SIZE floats of scratch.
template <typename T, typename P>
inline Statistics statistics(
    const thread Row<T, P>& row,
    Part part,
    threadgroup float* scratch,
    Place p) {
  Normalizer n = empty_normalizer();
  float target_z = score(row);
  float gap = 0.0f;
  float mass = 0.0f;
  if (row.label < ABSENT) {
    return {n.maxval, -INFINITY, target_z, gap, mass};
  }

  uint target = uint(row.label);
  uint lead = LANES > 1 ? skew(row.logits) : 0;
  for (uint step = 0; step < part.steps; step++) {
    uint first = first_class(part, step, lead);
    if (first + lead >= row.size + lead) {
      break;
    }
    float z[N_READS];
    float q[N_READS];
    load_z(row, first, z);
    load_q(row, first, q);
    if (!is_inside(first, row.size) || target - first < N_READS) {
      for (uint i = 0; i < N_READS; i++) {
        bool left_out = first + i >= row.size || first + i == target;
        z[i] = left_out ? -INFINITY : z[i];
        q[i] = left_out ? 0.0f : q[i];
      }
    }
    float old_max = n.maxval;
    n = accumulate(n, z);
    if (SPREAD) {
      float new_gap = add_weighted(0.0f, mass, n.maxval - old_max);
      float new_mass = 0.0f;
      for (int i = 0; i < N_READS; i++) {
        new_gap = add_weighted(new_gap, q[i], n.maxval - z[i]);
        new_mass += q[i];
      }
      gap += new_gap;
      mass += new_mass;
    }
  }

  float maxval = lanes_max(n.maxval, scratch, p);
  float sum = lanes_sum(rebase(n, maxval).sum, scratch + SIMD_SIZE, p);
  if (SPREAD) {
    gap = add_weighted(gap, mass, maxval - n.maxval);
    gap = lanes_sum(gap, scratch + 2 * SIMD_SIZE, p);
    mass = lanes_sum(mass, scratch + 3 * SIMD_SIZE, p);
  }
  return {maxval, precise::log(sum), target_z, gap, mass};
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
    uint first =
        first_class(part, BACKWARDS ? part.steps - 1 - step : step, lead);
    if (first + lead >= row.size + lead) {
      continue;
    }
    float vals[N_READS];
    if (row.label < ABSENT) {
      for (int i = 0; i < N_READS; i++) {
        vals[i] = row.label == IGNORED ? 0.0f : NAN;
      }
    } else {
      float q[N_READS];
      load_z(row, first, vals);
      load_q(row, first, q);
      for (int i = 0; i < N_READS; i++) {
        float val = softmax_weight * fast::exp(vals[i] - shift);
        vals[i] = chain(row, vals[i], SPREAD ? val - c.spread * q[i] : val);
      }
      replace(vals, uint(row.label) - first, at_target);
    }
    store(out, out_stride, first, row.size, vals);
  }
}

} // namespace xent
