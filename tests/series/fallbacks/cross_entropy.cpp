// mx.fast.cross_entropy with the series' text for mlx/fast.cpp. Preloaded, it
// takes the place of the function in the wheel's library.

#include <cstdlib>

#include "mlx/fast.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"

namespace mlx::core::fast {

namespace {

using Arrays = std::vector<array>;

Arrays gradient(const Arrays& inputs, Stream s) {
#include "vjp_fallback.inc"
  return custom_function(fallback)(inputs);
}

} // namespace

array cross_entropy(
    const array& logits,
    const array& targets,
    StreamOrDevice s_) {
  auto s = to_stream(s_);
#include "forward_fallback.inc"
#include "wide_targets.inc"
  if (!std::getenv("AS_PRIMITIVE")) {
    return fallback({logits, passed_targets})[0];
  }

  // A GPU's graph. custom_function, like fast::Custom, transforms its function
  // in every input, and the VJP takes the same inputs as CrossEntropyVJP.
  auto vjp = [s](const Arrays& in, const Arrays& cotangent, const Arrays& out) {
    auto grad = gradient({in[0], in[1], out[0], cotangent[0]}, s)[0];
    return Arrays{grad, zeros_like(in[1], s)};
  };
  return custom_function(fallback, vjp)({logits, passed_targets})[0];
}

} // namespace mlx::core::fast
