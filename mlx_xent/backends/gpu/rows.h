// Reading a row with every option, on the helpers of cross_entropy.h.
// interface.py defines the quantities, and launch.py the flags in capitals.

namespace xent {

static constant constexpr int ABSENT = -1;
static constant constexpr int IGNORED = -2;
static constant constexpr int INVALID = -3;
static constant constexpr int NO_CLASS = 0x7fffffff;

// exp is 0 from here down. Clamping to it keeps 0 * inf out of x * exp(x).
static constant constexpr float MIN_EXPONENT = -128.0f;

template <int N_DIMS, typename Shape, typename Strides>
inline int64_t row_offset(uint row, Shape shape, Strides strides) {
  int64_t offset = 0;
  for (int d = N_DIMS - 1; d > 0; d--) {
    offset += int64_t(row % uint(shape[d])) * strides[d];
    row /= uint(shape[d]);
  }
  return offset + int64_t(row) * strides[0];
}

// One row of logits, and how they become z.
template <typename T, bool HAS_SCALE, bool HAS_CAP>
struct Side {
  using Type = T;
  const device T* logits;
  int64_t stride;
  float scale;
  float softcap;
};

template <typename T, typename P>
struct Row {
  Side<T, SCALED, CAPPED> side;
  const device P* probabilities;
  const device float* class_weights;
  int64_t probabilities_stride;
  int64_t class_weights_stride;
  uint size;
  int label;
  float keep;
  float uniform_share;
};

// The classes that LANES threads share, and this thread's place among them.
// The body is read N_READS at a time, and what lies around it one by one.
struct Part {
  uint begin;
  uint body_begin;
  uint body_end;
  uint end;
  uint lane;
};

// A thread with a row to itself gathers at any stride. Threads that share one
// read 16 aligned bytes, if the row is contiguous. `lead` is the misalignment
// at `begin`.
inline Part
make_part(uint begin, uint end, uint lane, uint lead, bool contiguous) {
  uint body = begin;
  if (LANES > 1) {
    body = contiguous ? min(begin + (N_READS - lead) % N_READS, end) : end;
  }
  return {begin, body, end - (end - body) % N_READS, end, lane};
}

template <typename T, typename P>
inline Part
make_part(const thread Row<T, P>& row, uint begin, uint span, uint lane) {
  begin = min(begin, row.size);
  uint end = begin + min(span, row.size - begin);
  bool contiguous = row.side.stride == 1 &&
      (!PROBABILITIES || row.probabilities_stride == 1) &&
      (!(SPREAD && WEIGHTED) || row.class_weights_stride == 1);
  return make_part(
      begin, end, lane, misalignment(row.side.logits + begin), contiguous);
}

inline uint n_singles(Part part) {
  return (part.end - part.begin) - (part.body_end - part.body_begin);
}

// The class of the i-th element outside the body.
inline uint single(Part part, uint i) {
  i += part.begin;
  return i < part.body_begin ? i : i + (part.body_end - part.body_begin);
}

// N elements: one, or a read of the body.
template <int N, bool ALIGNED, typename T>
inline void
read(const device T* row, int64_t stride, uint first, thread float* vals) {
  if (N >= VEC_SIZE<T> && LANES > 1 &&
      (ALIGNED || misalignment(row + first) == 0)) {
    for (int i = 0; i + VEC_SIZE<T> <= N; i += VEC_SIZE<T>) {
      unpack<T>(load_vector(row + first + i), vals + i);
    }
    return;
  }
  stride = N > 1 && LANES > 1 ? 1 : stride;
  row += first * stride;
  for (int i = 0; i < N; i++) {
    vals[i] = float(row[i * stride]);
  }
}

// fma rounds each product here. Contracted into a later z - max, it would not
// be 0 at the maximum.
template <typename T, bool HAS_SCALE, bool HAS_CAP>
inline float to_z(Side<T, HAS_SCALE, HAS_CAP> side, float x) {
  float z = HAS_SCALE ? fma(side.scale, x, 0.0f) : x;
  if (HAS_CAP) {
    z = fma(side.softcap, precise::tanh(z * (1.0f / side.softcap)), 0.0f);
  }
  return z;
}

// The gradient of a logit from that of its z.
template <typename T, bool HAS_SCALE, bool HAS_CAP>
inline float to_logit(Side<T, HAS_SCALE, HAS_CAP> side, float z, float grad) {
  if (HAS_CAP) {
    float inverse = 1.0f / side.softcap;
    grad *= (side.softcap - z) * inverse;
    grad *= (side.softcap + z) * inverse;
  }
  return HAS_SCALE ? grad * side.scale : grad;
}

template <int N, bool ALIGNED = true, typename AnySide>
inline void read_z(AnySide side, uint first, thread float* z) {
  read<N, ALIGNED>(side.logits, side.stride, first, z);
  for (int i = 0; i < N; i++) {
    z[i] = to_z(side, z[i]);
  }
}

// What read_q leaves out, because it is the same for every class.
template <typename T, typename P>
inline float q_unit(const thread Row<T, P>& row) {
  return PROBABILITIES ? 1.0f : row.uniform_share;
}

template <int N, typename T, typename P>
inline void read_q(const thread Row<T, P>& row, uint first, thread float* q) {
  for (int i = 0; i < N; i++) {
    q[i] = 1.0f;
  }
  if (SPREAD && WEIGHTED) {
    read<N, false>(row.class_weights, row.class_weights_stride, first, q);
  }
  if (PROBABILITIES) {
    float p[N];
    read<N, false>(row.probabilities, row.probabilities_stride, first, p);
    for (int i = 0; i < N; i++) {
      q[i] *= row.keep * p[i] + row.uniform_share;
    }
  }
}

} // namespace xent
