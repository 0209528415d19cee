// Reading a row with every option, on the helpers of cross_entropy.h.
// interface.py defines the quantities, and launch.py the flags in capitals.

namespace xent {

static constant constexpr int ABSENT = -1;
static constant constexpr int IGNORED = -2;
static constant constexpr int INVALID = -3;

template <int N_DIMS, typename Shape, typename Strides>
inline int64_t row_offset(uint row, Shape shape, Strides strides) {
  int64_t offset = 0;
  for (int d = N_DIMS - 1; d > 0; d--) {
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
// The body is read N_READS at a time, and what lies around it one by one.
struct Part {
  uint begin;
  uint body_begin;
  uint body_end;
  uint end;
  uint lane;
};

// A thread with a row to itself gathers at any stride. Threads that share one
// read 16 aligned bytes, if the row is contiguous.
template <typename T, typename P>
inline Part
make_part(const thread Row<T, P>& row, uint begin, uint span, uint lane) {
  begin = min(begin, row.size);
  uint end = begin + min(span, row.size - begin);
  uint body = begin;
  if (LANES > 1) {
    bool contiguous = row.logits_stride == 1 &&
        (!PROBABILITIES || row.probabilities_stride == 1) &&
        (!(SPREAD && WEIGHTED) || row.class_weights_stride == 1);
    body += (N_READS - skew(row.logits + begin)) % N_READS;
    body = contiguous ? min(body, end) : end;
  }
  return {begin, body, end - (end - body) % N_READS, end, lane};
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
  constexpr int WIDTH = 16 / sizeof(T);
  if (N >= WIDTH && LANES > 1 && (ALIGNED || skew(row + first) == 0)) {
    for (int i = 0; i + WIDTH <= N; i += WIDTH) {
      load_wide(row + first + i, vals + i);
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
template <typename T, typename P>
inline float transform(const thread Row<T, P>& row, float x) {
  float z = SCALED ? fma(row.scale, x, 0.0f) : x;
  if (CAPPED) {
    z = fma(row.softcap, precise::tanh(z * (1.0f / row.softcap)), 0.0f);
  }
  return z;
}

template <int N, typename T, typename P>
inline void read_z(const thread Row<T, P>& row, uint first, thread float* z) {
  read<N, true>(row.logits, row.logits_stride, first, z);
  for (int i = 0; i < N; i++) {
    z[i] = transform(row, z[i]);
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
