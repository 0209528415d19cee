// The loss of one row, so that a whole loss takes a few kernels and not dozens
// of ops. The tests hold it to the values of the formula in Python.
//
// This is also C++: ../cpu/loss.h includes it, with a vector of rows for
// `Real`.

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
template <typename Real>
inline Real weigh(Real weight, Real x) {
  return weight == 0.0f && isinf(x) ? Real{} : weight * x;
}

template <typename T>
struct Formula {
  bool has_target; // a class, and not probabilities
  bool has_spread;
  T nll_factor;
  T z_loss;
};

// For a row of this `weight`, and with this `share` of the mean's denominator.
template <typename Terms, typename T, typename Real>
inline Terms coefficients_of(Formula<T> formula, Real weight, Real share) {
  Terms c = {};
  c.nll = formula.has_target ? weight * share * formula.nll_factor : Real{};
  c.spread = formula.has_spread ? weight : Real{};
  c.lse_squared = weight * formula.z_loss;
  return c;
}

template <typename Real, typename T, typename RowStatistics, typename Terms>
inline Real row_loss(Formula<T> formula, RowStatistics s, Terms c) {
  Real loss = {};
  if (formula.has_target) {
    loss = weigh(c.nll, logaddexp((s.maxval - s.score) + s.log_sum, Real{}));
  }
  if (formula.has_spread) {
    Real above_max = logaddexp(s.log_sum, s.score - s.maxval);
    loss += weigh(c.spread, s.qz_sum + weigh(s.q_sum, above_max));
  }
  if (formula.z_loss != 0.0f) {
    Real lse = logaddexp(s.maxval + s.log_sum, s.score);
    loss += weigh(c.lse_squared, lse * lse);
  }
  return loss;
}

template <typename T>
inline T mean_of(T total, T count) {
  return count == 0.0f ? weigh(count, total) : total / count;
}

} // namespace xent
