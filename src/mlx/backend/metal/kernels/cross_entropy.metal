#include <metal_common>
#include <metal_simdgroup>

using namespace metal;

// clang-format off
#include "mlx/backend/metal/kernels/utils.h"
#include "mlx/backend/metal/kernels/cross_entropy.h"

#define instantiate_cross_entropy(tname, type)                      \
  instantiate_kernel("cross_entropy_" #tname, cross_entropy, type)  \
  instantiate_kernel("cross_entropy_vjp_" #tname, cross_entropy_vjp, type)

instantiate_cross_entropy(float32, float)
instantiate_cross_entropy(float16, half)
instantiate_cross_entropy(bfloat16, bfloat16_t) // clang-format on
