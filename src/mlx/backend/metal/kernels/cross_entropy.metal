#include <metal_common>
#include <metal_simdgroup>

using namespace metal;

// clang-format off
#include "mlx/backend/metal/kernels/utils.h"
#include "mlx/backend/metal/kernels/cross_entropy.h"

#define instantiate_variants(func, tname, type)                     \
  instantiate_kernel("block_" #func "_" #tname, func, type, false)  \
  instantiate_kernel("looped_" #func "_" #tname, func, type, true)

#define instantiate_cross_entropy(tname, type)         \
  instantiate_variants(cross_entropy, tname, type)     \
  instantiate_variants(cross_entropy_vjp, tname, type)

instantiate_cross_entropy(float32, float)
instantiate_cross_entropy(float16, half)
instantiate_cross_entropy(bfloat16, bfloat16_t) // clang-format on
