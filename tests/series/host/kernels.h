// Stands in for mlx/backend/metal/kernels.h, which no wheel has.

#pragma once

#include "mlx/backend/metal/device.h"

namespace mlx::core {

#include "added/kernels.h"

template <typename... Args>
std::string get_template_definition(
    const std::string& name,
    const std::string& function,
    const std::string& first,
    Args... rest) {
  std::string f = function + "<" + (first + ... + (std::string(", ") + rest));
  return "\ntemplate [[host_name(\"" + name + "\")]] [[kernel]] decltype(" + f +
      ">) " + f + ">;\n";
}

} // namespace mlx::core
