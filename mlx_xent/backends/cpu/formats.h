// How numbers are stored. No conversion branches, so loops of them vectorize.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace xent {

inline uint32_t bits_of(float x) {
  return std::bit_cast<uint32_t>(x);
}

inline float float_of(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

// Drops the lowest `n` bits, rounding to nearest even.
inline uint32_t round_off(uint32_t bits, int n) {
  return (bits + (1u << (n - 1)) - 1 + ((bits >> n) & 1)) >> n;
}

template <typename T>
struct Native {
  using Stored = T;

  static T encode(T x) {
    return x;
  }

  static T decode(T x) {
    return x;
  }
};

struct BFloat16 {
  using Stored = uint16_t;

  static uint16_t encode(float x) {
    return x != x ? 0x7fc0 : round_off(bits_of(x), 16);
  }

  static float decode(uint16_t bits) {
    return float_of(uint32_t(bits) << 16);
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kInfinity = 0x7c00;

  static uint16_t encode(float x) {
    uint32_t magnitude = bits_of(x) & 0x7fffffff;
    uint32_t normal = std::min(round_off(magnitude - kRebias, 13), kInfinity);
    // Floats next to 0.5 are spaced like subnormal halves.
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t half = magnitude < bits_of(0x1p-14f) ? subnormal : normal;
    return (x != x ? 0x7e00 : half) | ((bits_of(x) >> 16) & 0x8000);
  }

  static float decode(uint16_t bits) {
    uint32_t sign = uint32_t(bits & 0x8000) << 16;
    uint32_t half = bits & 0x7fff;
    uint32_t normal = (half << 13) + (half < kInfinity ? 1 : 2) * kRebias;
    uint32_t subnormal = bits_of(float(int32_t(half)) * 0x1p-24f);
    return float_of(sign | (half < 0x400 ? subnormal : normal));
  }
};

} // namespace xent
