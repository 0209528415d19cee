// A row's gradient, from its statistics and the coefficients of the loss.

namespace xent {

struct Coefficients {
  float nll;
  float spread;
  float lse_squared;
};

// The gradient in z is softmax * exp(z - shift) - spread * q, or at_target.
struct Slope {
  float shift;
  float softmax;
  float spread;
  float at_target;
};

inline Slope make_slope(Statistics s, Coefficients c, float q_unit) {
  float shift = max(s.maxval, s.score);
  float rest = precise::exp((s.maxval - shift) + s.log_sum);
  float own = precise::exp(s.score - shift);
  float total = rest + own;
  float d_lse = c.spread * s.q_sum;
  if (c.lse_squared != 0.0f) {
    d_lse += 2.0f * c.lse_squared * (shift + precise::log(total));
  }
  // At the target, softmax - 1 is -rest / total, which does not cancel.
  float at_target = (d_lse * own - c.nll * rest) / total;
  return {shift, (c.nll + d_lse) / total, c.spread * q_unit, at_target};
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
    grad[i] = slope.softmax * fast::exp(vals[i] - slope.shift);
    grad[i] -= SPREAD ? slope.spread * q[i] : 0.0f;
  }
  replace<N>(grad, uint(row.label) - first, slope.at_target);
  for (int i = 0; i < N; i++) {
    if (CAPPED) {
      float inverse = 1.0f / row.softcap;
      grad[i] *= (row.softcap - vals[i]) * inverse;
      grad[i] *= (row.softcap + vals[i]) * inverse;
    }
    vals[i] = SCALED ? grad[i] * row.scale : grad[i];
  }
}

template <int N, typename T>
inline void
write(device T* row, int64_t stride, uint first, const thread float* vals) {
  if (N > 1 && LANES > 1) {
    store(row + first, 0, N_READS, vals);
    return;
  }
  for (int i = 0; i < N; i++) {
    row[(first + i) * stride] = T(vals[i]);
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
  if (row.label < ABSENT) {
    for (int i = 0; i < N; i++) {
      vals[i] = row.label == IGNORED ? 0.0f : NAN;
    }
  } else {
    read_z<N>(row, first, vals);
    differentiate<N>(row, slope, first, vals);
  }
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
  constexpr uint SPACING = LANES * N_READS;
  uint body = part.body_end - part.body_begin;
  uint i = part.lane * N_READS;
  if (LANES > 1 && row.label >= ABSENT) {
    for (; i + SPACING < body; i += 2 * SPACING) {
      uint first = part.body_end - N_READS - i;
      uint second = first - SPACING;
      float vals[2 * N_READS];
      read_z<N_READS>(row, first, vals);
      read_z<N_READS>(row, second, vals + N_READS);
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
