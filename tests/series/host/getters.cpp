// The series' two kernel getters, side by side.

#include "mlx/backend/common/compiled.h"
#include "mlx/backend/metal/jit/includes.h"
#include "mlx/backend/metal/kernels.h"

namespace mlx::core {

namespace metal {
#include "added/jit/includes.h"
} // namespace metal

namespace jit {
#include "added/jit_kernels.cpp"
} // namespace jit

namespace nojit {
#include "added/nojit_kernels.cpp"
} // namespace nojit

} // namespace mlx::core
