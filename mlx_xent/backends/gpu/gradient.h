// A row's gradient, from its statistics and the coefficients of the loss.

namespace xent {

struct Coefficients {
  float nll;
  float spread;
  float lse_squared;
  float lse;
  float entropy;
};

// With x = z - shift, the gradient in z is at_target, or
// (softmax - entropy * x) * exp(x) - spread * q.
struct Slope {
  float shift;
  float softmax;
  float entropy;
  float spread;
  float at_target;
};

inline Slope make_slope(Statistics s, Coefficients c, float q_unit) {
  float shift = max(s.maxval, s.score);
  float rest = precise::exp((s.maxval - shift) + s.log_sum);
  float own = precise::exp(s.score - shift);
  float total = rest + own;
  float d_lse = c.spread * s.q_sum;
  if (LSE) {
    d_lse += c.lse;
  }
  if (c.lse_squared != 0.0f) {
    d_lse += 2.0f * c.lse_squared * (shift + precise::log(total));
  }
  float d_own = 0.0f;
  if (ENTROPY_TERM) {
    float own_x = max(s.score - shift, MIN_EXPONENT);
    float rest_x = max(s.maxval - shift, MIN_EXPONENT);
    float pz_sum =
        precise::exp(rest_x) * s.pz_sum - rest * rest_x - own * own_x;
    d_lse -= c.entropy * (pz_sum / total);
    d_own = -c.entropy * own_x;
  }
  // At the target, softmax - 1 is -rest / total, which does not cancel.
  float at_target = ((d_lse + d_own) * own - c.nll * rest) / total;
  float softmax = (c.nll + d_lse) / total;
  return {shift, softmax, c.entropy / total, c.spread * q_unit, at_target};
}

// Turns N values of z, from class `first` on, into the gradient of the logits.
template <int N, typename T, typename P>
inline void differentiate(
    const thread Row<T, P>& row,
    Slope slope,
    uint first,
    thread float* vals) {
  float q[N];
  float grad[N];
  read_q<N>(row, first, q);
  for (int i = 0; i < N; i++) {
    float x = vals[i] - slope.shift;
    float entropy = ENTROPY_TERM ? slope.entropy * max(x, MIN_EXPONENT) : 0.0f;
    grad[i] = (slope.softmax - entropy) * fast::exp(x);
    grad[i] -= SPREAD ? slope.spread * q[i] : 0.0f;
  }
  replace<N>(grad, uint(row.label) - first, slope.at_target);
  for (int i = 0; i < N; i++) {
    vals[i] = to_logit(row.side, vals[i], grad[i]);
  }
}

template <int N, typename T>
inline void
write(device T* row, int64_t stride, uint first, const thread float* vals) {
  if (N > 1 && LANES > 1) {
    for (int i = 0; i + VEC_SIZE<T> <= N; i += VEC_SIZE<T>) {
      store_vector(row + first + i, vals + i);
    }
    return;
  }
  for (int i = 0; i < N; i++) {
    row[(first + i) * stride] = T(vals[i]);
  }
}

// The gradient of a row that is not read.
template <typename T>
inline void fill(device T* row, int64_t stride, Part part, float val) {
  float vals[N_READS];
  for (int i = 0; i < N_READS; i++) {
    vals[i] = val;
  }
  uint first = part.body_begin + part.lane * N_READS;
  for (; first < part.body_end; first += LANES * N_READS) {
    write<N_READS>(row, stride, first, vals);
  }
  for (uint i = part.lane; i < n_singles(part); i += LANES) {
    write<1>(row, stride, single(part, i), vals);
  }
}

template <int N, typename T, typename P>
inline void write_gradient(
    const thread Row<T, P>& row,
    Slope slope,
    uint first,
    device T* out,
    int64_t out_stride) {
  float vals[N];
  read_z<N>(row.side, first, vals);
  differentiate<N>(row, slope, first, vals);
  write<N>(out, out_stride, first, vals);
}

// Goes backwards, since the end of a row that was just read is still cached.
template <typename T, typename P>
inline void gradient(
    const thread Row<T, P>& row,
    Part part,
    Slope slope,
    device T* out,
    int64_t out_stride) {
  if (row.label < ABSENT) {
    fill(out, out_stride, part, row.label == IGNORED ? 0.0f : NAN);
    return;
  }
  constexpr uint SPACING = LANES * N_READS;
  uint body = part.body_end - part.body_begin;
  uint i = part.lane * N_READS;
  if (LANES > 1) {
    for (; i + SPACING < body; i += 2 * SPACING) {
      uint first = part.body_end - N_READS - i;
      uint second = first - SPACING;
      float vals[2 * N_READS];
      read_z<N_READS>(row.side, first, vals);
      read_z<N_READS>(row.side, second, vals + N_READS);
      differentiate<N_READS>(row, slope, first, vals);
      write<N_READS>(out, out_stride, first, vals);
      differentiate<N_READS>(row, slope, second, vals + N_READS);
      write<N_READS>(out, out_stride, second, vals + N_READS);
    }
  }
  for (; i < body; i += SPACING) {
    uint first = part.body_end - N_READS - i;
    write_gradient<N_READS>(row, slope, first, out, out_stride);
  }
  for (i = part.lane; i < n_singles(part); i += LANES) {
    write_gradient<1>(row, slope, single(part, i), out, out_stride);
  }
}

} // namespace xent
