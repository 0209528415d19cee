// Vectors of the machine's own width, and the arithmetic that they lack.

#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#define XENT_INLINE inline __attribute__((always_inline))
#define XENT_INLINE_LAMBDA __attribute__((always_inline))

namespace xent {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};

template <typename T>
using Vector = typename VectorOf<T>::type;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;

// An integer as wide as T, whose vectors have as many lanes.
template <typename T>
using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <typename T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

template <typename T>
constexpr T kInf = std::numeric_limits<T>::infinity();

template <typename T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <typename T>
XENT_INLINE Vector<T> splat(T x) {
  return x - Vector<T>{};
}

template <typename T>
XENT_INLINE Vector<T> load(const T* from) {
  Vector<T> x;
  std::memcpy(&x, from, sizeof(x));
  return x;
}

template <typename T>
XENT_INLINE void store(T* to, Vector<T> x) {
  std::memcpy(to, &x, sizeof(x));
}

// `b` if either is NaN.
template <typename V>
XENT_INLINE V larger(V a, V b) {
#ifdef __AVX2__
  // Given a constant, GCC would compare and then blend.
  if constexpr (std::is_same_v<V, Vector<float>>) {
    asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
  }
#endif
  return a > b ? a : b;
}

template <typename V>
XENT_INLINE V magnitude(V x) {
  return larger(x, -x);
}

// 0, 1, 2 and so on.
template <typename T>
XENT_INLINE Vector<T> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vector<T>{I...};
  }(std::make_integer_sequence<int, kLanes<T>>());
}

// Every other lane of `a` and then of `b`, starting with lane `First`.
template <typename T, int First>
XENT_INLINE Vector<T> every_other(Vector<T> a, Vector<T> b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (2 * I + First)...);
#else
    return __builtin_shuffle(a, b, Vector<Int<T>>{(2 * I + First)...});
#endif
  }(std::make_integer_sequence<int, kLanes<T>>());
}

// Copies a square of vectors, each a pitch after the last, lanes for vectors.
template <typename T>
void transpose(const T* from, int from_pitch, T* to, int to_pitch) {
  constexpr int N = kLanes<T>;
  Vector<T> square[N], next[N];
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) {
    square[i] = load(from + i * from_pitch);
  }
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(N); ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      next[i] = every_other<T, 0>(square[2 * i], square[2 * i + 1]);
      next[i + N / 2] = every_other<T, 1>(square[2 * i], square[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) {
      square[i] = next[i];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) {
    store(to + i * to_pitch, square[i]);
  }
}

// `x`, with the lowest finite number for -inf, so that 0 * x is 0.
template <typename T>
XENT_INLINE Vector<T> finite(Vector<T> x) {
  return larger(splat(kLowest<T>), x);
}

template <typename T>
struct Binary {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr int mantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int bias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, left biased in the lowest bits.
  static constexpr T rounder = T(Bits(3) << (mantissa - 1)) + bias;
  // ln(2) in two parts, the first so short that its multiples are exact.
  static constexpr T ln2_high = 0.693359375;
  static constexpr T ln2_low = -2.1219444005469058e-4;
};

// exp(x) as power * (1 + fraction), for NaN and any x that does not overflow.
// Results below the normal range are 0.
template <typename T>
struct Exponential {
  Vector<T> power, fraction;

  XENT_INLINE explicit Exponential(Vector<T> x) {
    using B = Binary<T>;
    x = clamp(x);
    Vector<T> rounded = x * std::numbers::log2e_v<T> + B::rounder;
    Vector<T> n = rounded - B::rounder;
    Vector<T> r = (x - n * B::ln2_high) - n * B::ln2_low;
    power = Vector<T>(Vector<typename B::Bits>(rounded) << B::mantissa);
    // The even and the odd terms do not wait for each other.
    Vector<T> r2 = r * r;
    fraction = r2 * (series<3, 6>(r2) * r + series<2, 2>(r2)) + r;
  }

  // A finite number with the same exponential.
  static XENT_INLINE Vector<T> clamp(Vector<T> x) {
    return larger(splat(-Binary<T>::bias * std::numbers::ln2_v<T>), x);
  }

  XENT_INLINE Vector<T> value() const {
    return power * fraction + power;
  }

  XENT_INLINE Vector<T> minus_one() const {
    return power * fraction + (power - 1);
  }

 private:
  // The sum of r^(k - K) / k! for k = K, K + 2 and so on, as far as T needs.
  template <int K, int64_t Factorial>
  static XENT_INLINE Vector<T> series(Vector<T> r2) {
    constexpr T coefficient = 1.0 / Factorial;
    if constexpr (K >= (sizeof(T) == 4 ? 6 : 12)) {
      return splat(coefficient);
    } else {
      return series<K + 2, Factorial*(K + 1) * (K + 2)>(r2) * r2 + coefficient;
    }
  }
};

template <typename T>
XENT_INLINE Vector<T> exp(Vector<T> x) {
  return Exponential<T>(x).value();
}

// For 0, NaN and positive normal numbers. Near 1 it is as accurate as
// `x_minus_one`, so it also serves as log1p.
template <typename T>
XENT_INLINE Vector<T> log(Vector<T> x, Vector<T> x_minus_one) {
  using V = Vector<T>;
  using B = Binary<T>;
  using Bits = Vector<typename B::Bits>;
  // x = 2^n * m, with m between sqrt(1/2) and sqrt(2).
  Bits to_one = Bits(splat<T>(1)) - Bits(splat(std::numbers::sqrt2_v<T> / 2));
  Bits biased = (Bits(x) + to_one) >> B::mantissa;
  V m = V(Bits(x) - ((biased - B::bias) << B::mantissa));
  V n = V(Bits(splat(B::rounder)) + biased - B::bias) - B::rounder;
  // log(m) = 2 * atanh(s), by its series.
  V s = (n == 0 ? x_minus_one : m - 1) / (m + 1), series = {};
#pragma GCC unroll 11
  for (int k = sizeof(T) == 4 ? 9 : 21; k > 0; k -= 2) {
    series = series * (s * s) + T(2) / k;
  }
  V y = n * B::ln2_high + (n * B::ln2_low + s * series);
  return x > 0 ? y : x == 0 ? splat(-kInf<T>) : x;
}

template <typename T>
XENT_INLINE Vector<T> log(Vector<T> x) {
  return log<T>(x, x - 1);
}

template <typename T>
struct Tanh {
  Vector<T> value, slope;

  XENT_INLINE explicit Tanh(Vector<T> x) {
    Exponential<T> e(-2 * magnitude(x));
    Vector<T> sum = 1 + e.value();
    Vector<T> size = -e.minus_one() / sum;
    value = x < 0 ? -size : size;
    // 1 - tanh^2, without the cancellation.
    slope = e.value() * (1 + size) * (1 + size);
  }
};

} // namespace xent
