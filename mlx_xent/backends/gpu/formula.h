// objective.py for one row, so that a whole loss takes a few launches and not
// dozens. The tests hold both to the same values.

namespace xent {

// Which targets are ignored.
struct Ignored {
  bool has_index;
  ulong index; // as its two's complement, if negative
  bool invalid;
};

template <typename Target>
inline int label_of(Target target, uint size, Ignored ignored) {
  ulong bits = ulong(target);
  if (ignored.has_index && bits == ignored.index) {
    return IGNORED;
  }
  if (bits < size) {
    return int(bits);
  }
  return ignored.invalid ? int(IGNORED) : int(INVALID);
}

// weight * x, in which 0 * inf is 0 and NaN stays NaN.
inline float weigh(float weight, float x) {
  return weight == 0.0f && isinf(x) ? 0.0f : weight * x;
}

inline float row_loss(Statistics s, Coefficients c) {
  float loss = 0.0f;
  if (!PROBABILITIES) {
    loss = weigh(c.nll, logaddexp((s.maxval - s.score) + s.log_sum, 0.0f));
  }
  if (SPREAD) {
    float above_max = logaddexp(s.log_sum, s.score - s.maxval);
    loss += weigh(c.spread, s.qz_sum + weigh(s.q_sum, above_max));
  }
  if (c.lse_squared != 0.0f) {
    float lse = logaddexp(s.maxval + s.log_sum, s.score);
    loss += c.lse_squared * lse * lse;
  }
  return loss;
}

} // namespace xent
