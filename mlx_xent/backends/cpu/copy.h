// Copies between a block of a strided array and a buffer, converting the type.

#pragma once

#include <algorithm>

#include "kernels.h"

namespace xent {

struct Range {
  int64_t begin, end;

  int64_t size() const {
    return end - begin;
  }

  // How many pieces of `length` cover the range, and one of them.
  int64_t pieces(int64_t length) const {
    return (size() + length - 1) / length;
  }

  Range piece(int64_t index, int64_t length) const {
    int64_t first = begin + index * length;
    return {first, std::min(first + length, end)};
  }
};

struct Block {
  Range rows;
  Range classes = {0, 1};
};

// Rows that lie one stride apart.
struct Run {
  int64_t offset, size;
};

inline Run run_from(const View& view, int64_t row) {
  const auto& dims = view.row_dims;
  int64_t offset = 0;
  int64_t inner = dims.size() == 1 ? row : row % dims.back().size;
  for (size_t d = dims.size() - 1; d > 0; --d) {
    offset += row % dims[d].size * dims[d].stride;
    row /= dims[d].size;
  }
  return {offset + row * dims[0].stride, dims.back().size - inner};
}

// How far apart a buffer holds its rows, and its classes.
struct Pitch {
  int64_t rows = 1, classes = 1;
};

// For float and double, or for int32_t and int64_t if the array holds integers.
template <typename T>
void read_block(
    const View& view,
    const Block& block,
    T* buffer,
    Pitch pitch = {});

template <typename T>
void write_block(
    const View& view,
    const Block& block,
    const T* buffer,
    Pitch = {});

} // namespace xent
