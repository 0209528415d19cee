// A row's statistics, and the one rule by which threads and parts merge them.

namespace xent {

struct Statistics {
  float maxval;
  float log_sum;
  float score;
  float qz_sum;
  float q_sum;
  float pz_sum;
  int argmax;
};

struct Sums {
  Normalizer n;
  float qz_sum;
  float q_sum;
  float pz_sum;
  int argmax;
};

// total + weight * x, in which 0 * inf is 0.
inline float add_weighted(float total, float weight, float x) {
  return weight == 0.0f ? total : fma(weight, x, total);
}

inline Sums empty_sums() {
  return {empty_normalizer(), 0.0f, 0.0f, 0.0f, NO_CLASS};
}

inline Sums rebase(Sums s, float maxval) {
  float x = s.n.maxval - maxval;
  float factor = fast::exp(x);
  s.n = {maxval, s.n.sum * factor};
  s.qz_sum = SPREAD ? add_weighted(s.qz_sum, s.q_sum, -x) : 0.0f;
  s.pz_sum = s.pz_sum * factor - s.n.sum * max(x, MIN_EXPONENT);
  s.argmax = x == 0.0f ? s.argmax : int(NO_CLASS);
  return s;
}

// Adds the N classes from `first` on, but for the target. A sum that the flags
// leave unread costs nothing.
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
  s = rebase(s, max_of<N>(s.n.maxval, z));
  float qz_sum = 0.0f, q_sum = 0.0f;
  uint tied = N;
  for (int i = N - 1; i >= 0; i--) {
    float x = z[i] - s.n.maxval;
    float p = fast::exp(x);
    s.n.sum += p;
    s.pz_sum -= p * max(x, MIN_EXPONENT);
    qz_sum = add_weighted(qz_sum, q[i], -x);
    q_sum += q[i];
    tied = z[i] == s.n.maxval ? uint(i) : tied;
  }
  s.qz_sum += qz_sum;
  s.q_sum += q_sum;
  s.argmax = tied < N ? min(s.argmax, int(first + tied)) : s.argmax;
  return s;
}

// In halves, which floats hold exactly. Needs 2 * SIMD_SIZE floats of scratch.
inline int row_min(int val, threadgroup float* scratch, RowThreads threads) {
  int high = -int(row_reduce<MaxOp>(-float(val >> 16), scratch, threads));
  int own_low = val >> 16 == high ? val & 0xffff : 0xffff;
  return high << 16 |
      -int(row_reduce<MaxOp>(-float(own_low), scratch + SIMD_SIZE, threads));
}

template <typename T, typename P>
inline float score(const thread Row<T, P>& row) {
  if (row.label < 0) {
    return row.label == ABSENT ? -INFINITY : row.label == IGNORED ? 0.0f : NAN;
  }
  float z;
  read_z<1>(row.side, row.label, &z);
  return z == INFINITY ? NAN : z;
}

// Needs 7 * SIMD_SIZE floats of scratch.
template <typename T, typename P>
inline Statistics statistics(
    const thread Row<T, P>& row,
    Part part,
    threadgroup float* scratch,
    RowThreads threads) {
  Sums s = empty_sums();
  if (row.label < ABSENT) {
    return {s.n.maxval, -INFINITY, score(row), 0.0f, 0.0f, 0.0f, NO_CLASS};
  }

  constexpr uint SPACING = LANES * N_READS;
  uint first = part.body_begin + part.lane * N_READS;
  if (LANES > SIMD_SIZE) { // two reads under way hide the latency of long rows
    for (; first + SPACING < part.body_end; first += 2 * SPACING) {
      float z[2 * N_READS];
      read_z<N_READS>(row.side, first, z);
      read_z<N_READS>(row.side, first + SPACING, z + N_READS);
      s = add<N_READS>(s, row, first, z);
      s = add<N_READS>(s, row, first + SPACING, z + N_READS);
    }
  }
  for (; first < part.body_end; first += SPACING) {
    float z[N_READS];
    read_z<N_READS>(row.side, first, z);
    s = add<N_READS>(s, row, first, z);
  }
  for (uint i = part.lane; i < n_singles(part); i += LANES) {
    float z;
    read_z<1>(row.side, single(part, i), &z);
    s = add<1>(s, row, single(part, i), &z);
  }

  s = rebase(s, row_reduce<MaxOp>(s.n.maxval, scratch, threads));
  float sum = row_reduce<SumOp>(s.n.sum, scratch + SIMD_SIZE, threads);
  Statistics all = {s.n.maxval, precise::log(sum), score(row)};
  if (SPREAD) {
    all.qz_sum = q_unit(row) *
        row_reduce<SumOp>(s.qz_sum, scratch + 2 * SIMD_SIZE, threads);
    all.q_sum = q_unit(row) *
        row_reduce<SumOp>(s.q_sum, scratch + 3 * SIMD_SIZE, threads);
  }
  if (ENTROPY) {
    all.pz_sum = row_reduce<SumOp>(s.pz_sum, scratch + 4 * SIMD_SIZE, threads);
  }
  if (ARGMAX) {
    all.argmax = row_min(s.argmax, scratch + 5 * SIMD_SIZE, threads);
  }
  return all;
}

// The float statistics are stored as (fields, parts, rows).
static constant constexpr int PZ_SUM_FIELD = SPREAD ? 5 : 3;

// `out` points to one part's.
inline void store_statistics(device float* out, size_t stride, Statistics s) {
  out[0] = s.maxval;
  out[stride] = s.log_sum;
  out[2 * stride] = s.score;
  if (SPREAD) {
    out[3 * stride] = s.qz_sum;
    out[4 * stride] = s.q_sum;
  }
  if (ENTROPY) {
    out[PZ_SUM_FIELD * stride] = s.pz_sum;
  }
}

// `in` points to one part's, in any address space.
template <typename Pointer>
inline Statistics load_part(Pointer in, size_t stride) {
  Statistics s = {in[0], in[stride], in[2 * stride]};
  s.qz_sum = SPREAD ? float(in[3 * stride]) : 0.0f;
  s.q_sum = SPREAD ? float(in[4 * stride]) : 0.0f;
  s.pz_sum = ENTROPY ? float(in[PZ_SUM_FIELD * stride]) : 0.0f;
  return s;
}

// Merges a row's parts. `in` points to the first.
template <typename Pointer>
inline Statistics load_statistics(Pointer in, uint n_parts, size_t n_rows) {
  size_t stride = n_parts * n_rows;
  Statistics first = load_part(in, stride);
  if (n_parts == 1) {
    return first;
  }
  Statistics all = {first.maxval, 0.0f, first.score};
  for (uint i = 1; i < n_parts; i++) {
    all.maxval = max(all.maxval, float(in[i * n_rows]));
  }
  float sum = 0.0f;
  for (uint i = 0; i < n_parts; i++) {
    Statistics part = load_part(in + i * n_rows, stride);
    Normalizer n = {part.maxval, precise::exp(part.log_sum)};
    Sums s = {n, part.qz_sum, part.q_sum, part.pz_sum};
    s = rebase(s, all.maxval);
    sum += s.n.sum;
    all.qz_sum += s.qz_sum;
    all.q_sum += s.q_sum;
    all.pz_sum += s.pz_sum;
  }
  all.log_sum = precise::log(sum);
  return all;
}

} // namespace xent
