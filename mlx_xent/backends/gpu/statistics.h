// A row's statistics, and the one rule by which threads and parts merge them.

namespace xent {

struct Statistics {
  float maxval;
  float log_sum;
  float score;
  float qz_sum;
  float q_sum;
};

struct Sums {
  Normalizer n;
  float qz_sum;
  float q_sum;
};

// total + weight * x, in which 0 * inf is 0.
inline float add_weighted(float total, float weight, float x) {
  return weight == 0.0f ? total : fma(weight, x, total);
}

inline Sums rebase(Sums s, float maxval) {
  float qz_sum = add_weighted(s.qz_sum, s.q_sum, maxval - s.n.maxval);
  return {rebase(s.n, maxval), qz_sum, s.q_sum};
}

// Adds the N classes from `first` on, but for the target.
template <int N, typename T, typename P>
inline Sums
add(Sums s, const thread Row<T, P>& row, uint first, thread float* z) {
  float q[N];
  read_q<N>(row, first, q);
  if (uint(row.label) - first < N) {
    for (uint i = 0; i < N; i++) {
      z[i] = first + i == uint(row.label) ? -INFINITY : z[i];
      q[i] = first + i == uint(row.label) ? 0.0f : q[i];
    }
  }
  Normalizer n = accumulate<N>(s.n, z);
  if (!SPREAD) {
    return {n, 0.0f, 0.0f};
  }
  float qz_sum = add_weighted(0.0f, s.q_sum, n.maxval - s.n.maxval);
  float q_sum = 0.0f;
  for (int i = 0; i < N; i++) {
    qz_sum = add_weighted(qz_sum, q[i], n.maxval - z[i]);
    q_sum += q[i];
  }
  return {n, s.qz_sum + qz_sum, s.q_sum + q_sum};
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
  Sums s = {empty_normalizer(), 0.0f, 0.0f};
  if (row.label < ABSENT) {
    return {s.n.maxval, -INFINITY, score(row), 0.0f, 0.0f};
  }

  constexpr uint SPACING = LANES * N_READS;
  uint first = part.body_begin + part.lane * N_READS;
  if (LANES > SIMD_SIZE) { // two reads under way hide the latency of long rows
    for (; first + SPACING < part.body_end; first += 2 * SPACING) {
      float z[2 * N_READS];
      read_z<N_READS>(row, first, z);
      read_z<N_READS>(row, first + SPACING, z + N_READS);
      s = add<N_READS>(s, row, first, z);
      s = add<N_READS>(s, row, first + SPACING, z + N_READS);
    }
  }
  for (; first < part.body_end; first += SPACING) {
    float z[N_READS];
    read_z<N_READS>(row, first, z);
    s = add<N_READS>(s, row, first, z);
  }
  for (uint i = part.lane; i < n_singles(part); i += LANES) {
    float z;
    read_z<1>(row, single(part, i), &z);
    s = add<1>(s, row, single(part, i), &z);
  }

  s = rebase(s, lanes_max(s.n.maxval, scratch, p));
  s.n.sum = lanes_sum(s.n.sum, scratch + SIMD_SIZE, p);
  if (SPREAD) {
    s.qz_sum = q_unit(row) * lanes_sum(s.qz_sum, scratch + 2 * SIMD_SIZE, p);
    s.q_sum = q_unit(row) * lanes_sum(s.q_sum, scratch + 3 * SIMD_SIZE, p);
  }
  return {s.n.maxval, precise::log(s.n.sum), score(row), s.qz_sum, s.q_sum};
}

// Statistics are stored as (fields, parts, rows). `out` points to one part's.
inline void store_statistics(device float* out, size_t stride, Statistics s) {
  out[0] = s.maxval;
  out[stride] = s.log_sum;
  out[2 * stride] = s.score;
  if (SPREAD) {
    out[3 * stride] = s.qz_sum;
    out[4 * stride] = s.q_sum;
  }
}

// Merges a row's parts. `in` points to the first, in any address space.
template <typename Pointer>
inline Statistics load_statistics(Pointer in, uint n_parts, size_t n_rows) {
  size_t stride = n_parts * n_rows;
  Statistics all = {in[0], in[stride], in[2 * stride], 0.0f, 0.0f};
  if (n_parts == 1) {
    all.qz_sum = SPREAD ? float(in[3 * stride]) : 0.0f;
    all.q_sum = SPREAD ? float(in[4 * stride]) : 0.0f;
    return all;
  }
  for (uint part = 1; part < n_parts; part++) {
    all.maxval = max(all.maxval, float(in[part * n_rows]));
  }
  float sum = 0.0f;
  for (uint part = 0; part < n_parts; part++) {
    size_t i = part * n_rows;
    Sums s = {{in[i], precise::exp(float(in[i + stride]))}, 0.0f, 0.0f};
    if (SPREAD) {
      s.qz_sum = in[i + 3 * stride];
      s.q_sum = in[i + 4 * stride];
    }
    s = rebase(s, all.maxval);
    sum += s.n.sum;
    all.qz_sum += s.qz_sum;
    all.q_sum += s.q_sum;
  }
  all.log_sum = precise::log(sum);
  return all;
}

} // namespace xent
