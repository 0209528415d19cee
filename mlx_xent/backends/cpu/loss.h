// The formula between statistics and gradient, a vector of rows at a time. It
// is the GPU's own header, which needs the names that come before it here.

#pragma once

#include "band.h"

namespace xent {

using uint = uint32_t;
using ulong = uint64_t;
constexpr int32_t IGNORED = kIgnored, INVALID = kInvalid;

template <typename V>
XENT_INLINE auto isinf(V x) {
  return magnitude(x) == V{} + kInf<float>;
}

template <typename V>
XENT_INLINE V logaddexp(V a, V b) {
  V x = exp<Lane<V>>(-magnitude(a - b));
  return larger(a, b) + log<Lane<V>>(1 + x, x);
}

} // namespace xent

#include "../gpu/formula.h"

namespace xent {

// A band's labels, which with a formula are read from raw targets.
template <typename T>
void read_labels(const Call& call, Range rows, Labels<T>& labels) {
  Int<T>* out = labels.data();
  if (call.has_formula && !call.probabilities) {
    int64_t targets[kBand<T>];
    read_block(call.labels, {rows}, targets);
    Ignored ignored{
        call.ignore_index.has_value(),
        call.ignore_index.value_or(0),
        call.ignore_invalid};
    uint classes = call.classes;
    for (int i = 0, n = rows.size(); i < n; ++i) {
      out[i] = label_of(targets[i], classes, ignored);
    }
  } else {
    read_block(call.labels, {rows}, out);
  }
  std::fill(out + rows.size(), out + kBand<T>, kIgnored);
}

// What ../gpu/locate.metal finds for a row, for each row of a band.
template <typename T>
struct Weights {
  struct Coefficients {
    Vector<T> nll, spread, lse_squared;
  };

  Formula<T> formula;
  PerRow<T> weight; // 0 in a row that does not count
  PerRow<T> share; // of the mean's denominator

  explicit Weights(const Call& call)
      : formula{
            !call.probabilities,
            bool(call.mix),
            T(call.nll_factor),
            T(call.z_loss)} {}

  void read(const Call& call, Range rows, Labels<T>& labels) {
    bool by_class = call.class_weights && formula.has_target;
    if (by_class) {
      auto* weights = static_cast<const T*>(call.class_weights.data);
      int64_t stride = call.class_weights.class_stride;
      for (int i = 0, n = rows.size(); i < n; ++i) {
        share.data()[i] = weights[larger<Int<T>>(labels.data()[i], 0) * stride];
      }
    }
    weight.read(call.weights, rows);
    for (int i = 0, n = rows.pieces(kLanes<T>); i < n; ++i) {
      Vector<T> zero = {}, one = zero + 1;
      auto counts = labels[i] >= kAbsent;
      weight[i] = counts ? (call.weights ? weight[i] : one) : zero;
      share[i] = counts ? (by_class ? share[i] : one) : zero;
    }
  }

  Coefficients coefficients(int column) {
    return coefficients_of<Coefficients>(
        formula, weight[column], share[column]);
  }
};

} // namespace xent
