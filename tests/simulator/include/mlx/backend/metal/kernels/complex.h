// Stands in for MLX's header, which overloads members on their address space.
// This is only enough for utils.h to parse.

#pragma once

template <typename T>
struct complex_t {
  constexpr complex_t(T re, T im) : real(re), imag(im) {}
  T real;
  T imag;
};

using complex64_t = complex_t<float>;
