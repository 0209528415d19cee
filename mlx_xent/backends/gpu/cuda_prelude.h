// What the kernels use of the Metal Shading Language, in CUDA.

#define device
#define thread
#define constant const
#define MLX_MTL_PRAGMA_UNROLL _Pragma("unroll")
#define threadgroup_barrier(flags) __syncthreads()

#define threadgroup_position_in_grid blockIdx
#define threadgroups_per_grid gridDim
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)
#define simdgroups_per_threadgroup (blockDim.x / 32)

#undef INFINITY
#undef NAN
#undef FLT_MAX
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX __int_as_float(0x7f7fffff)

using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;

template <typename To, typename From>
inline To as_type(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline float simd_shuffle_xor(float val, ushort mask) {
  return __shfl_xor_sync(~0u, val, mask);
}

inline bool simd_any(bool val) {
  return __any_sync(~0u, val);
}

inline float simd_max(float val) {
  for (int mask = 16; mask > 0; mask /= 2) {
    val = fmaxf(val, simd_shuffle_xor(val, mask));
  }
  return val;
}

inline float simd_sum(float val) {
  for (int mask = 16; mask > 0; mask /= 2) {
    val += simd_shuffle_xor(val, mask);
  }
  return val;
}

namespace fast {
// As on Metal, denormal results are flushed.
inline float exp(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504f));
  return y;
}

inline float log(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y * 0.693147181f;
}
} // namespace fast

namespace precise {
using ::exp;
using ::log;
using ::max;
using ::tanh;
} // namespace precise
