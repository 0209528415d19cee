// mx.fast.cross_entropy with the series' text for mlx/fast.cpp. Preloaded, it
// takes the place of the function in the wheel's library. $FIXES lists the
// patches to use, by number. Each of the others has a stand-in with its fault.

#include <cstdlib>
#include <cstring>

#include "mlx/fast.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"

namespace mlx::core::fast {

namespace {

using Arrays = std::vector<array>;
using Function = std::function<Arrays(const Arrays&)>;

bool has_fix(char number) {
  return std::strchr(std::getenv("FIXES"), number);
}

Function vjp_fallback(Stream s) {
#include "vjp_fallback.inc"
  if (has_fix('1')) {
    return fallback;
  }
  return [](const Arrays& in) {
    auto column = [&](int i) { return expand_dims(in[i], -1); };
    auto log_p = in[0] - take_along_axis(in[0], column(1), -1) - column(2);
    auto one_hot = arange(in[0].shape(-1)) == column(1);
    return Arrays{astype((exp(log_p) - one_hot) * column(3), in[0].dtype())};
  };
}

array pass_targets(const array& logits, const array& targets, Stream s) {
#include "wide_targets.inc"
  return has_fix('2') ? passed_targets : astype(targets, int32);
}

Function forward_fallback(Stream s) {
#include "forward_fallback.inc"
  if (has_fix('3')) {
    return fallback;
  }
  return [](const Arrays& in) {
    auto picked = take_along_axis(in[0], expand_dims(in[1], -1), -1);
    return Arrays{astype(logsumexp(in[0], -1) - squeeze(picked, -1), float32)};
  };
}

// Given no rule at all, custom_function would return the function itself.
Function as_primitive(Function fun) {
  auto rule = [fun](const Arrays& in, const Arrays& cotangents, const Arrays&) {
    return vjp(fun, in, cotangents).second;
  };
  return custom_function(fun, rule);
}

// The primitive refuses a gradient in its targets. This rule, like its own,
// runs only if one is asked for.
array refuse_gradient(const array& targets) {
  auto rule = [](const Arrays&, const Arrays&, const Arrays&) -> Arrays {
    throw std::invalid_argument("The targets were differentiated.");
  };
  return custom_function(
      [](const Arrays& in) { return in; }, rule)({targets})[0];
}

} // namespace

array cross_entropy(
    const array& logits,
    const array& targets,
    StreamOrDevice s_) {
  auto s = to_stream(s_);
  auto fallback = forward_fallback(s);
  auto passed_targets = pass_targets(logits, targets, s);
  bool asks_for_cpu = !std::holds_alternative<std::monostate>(s_);
  if (!std::getenv("AS_PRIMITIVE") || asks_for_cpu) {
    return fallback({logits, passed_targets})[0];
  }

  // A GPU's graph. custom_function, like fast::Custom, transforms its function
  // in every input, and the VJP takes the same inputs as CrossEntropyVJP.
  auto vjp = [s](const Arrays& in, const Arrays& cotangent, const Arrays& out) {
    Arrays inputs = {in[0], in[1], out[0], cotangent[0]};
    auto grad = as_primitive(vjp_fallback(s))(inputs)[0];
    return Arrays{grad, zeros_like(in[1], s)};
  };
  return custom_function(
      fallback, vjp)({logits, refuse_gradient(passed_targets)})[0];
}

} // namespace mlx::core::fast
