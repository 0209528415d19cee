// Copies between a block of a strided array and a buffer, converting the type.

#pragma once

#include <algorithm>
#include <cstdlib>
#include <type_traits>

#include "formats.h"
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

// One loop of a copy: its length, and its step in the array and in the buffer.
struct Loop {
  int64_t size, stride, pitch;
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

// A const buffer is the source; any other is the destination.
template <typename Format, typename T>
void copy_loop(
    typename Format::Stored* __restrict array,
    T* __restrict buffer,
    Loop loop) {
  auto run = [&](int64_t stride, int64_t pitch) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < loop.size; ++i) {
      if constexpr (std::is_const_v<T>) {
        array[i * stride] = Format::encode(buffer[i * pitch]);
      } else {
        buffer[i * pitch] = Format::decode(array[i * stride]);
      }
    }
  };
  // With constant steps, the compiler vectorizes the loop.
  if (loop.stride == 1 && loop.pitch == 1) {
    run(1, 1);
  } else if (!std::is_const_v<T> && loop.stride == 0 && loop.pitch == 1) {
    run(0, 1);
  } else if (loop.pitch == 1) {
    run(loop.stride, 1);
  } else {
    run(loop.stride, loop.pitch);
  }
}

// The inner loop should be long, and should not touch a page per element.
inline bool classes_go_inside(Loop rows, Loop classes) {
  if (rows.size < 8 || classes.size < 8) {
    return classes.size > rows.size;
  }
  return std::abs(rows.stride) > 64 * std::abs(classes.stride);
}

template <typename Format, typename T>
void copy_block(const View& view, Block block, T* buffer, int64_t pitch) {
  auto* data = static_cast<typename Format::Stored*>(view.data) +
      block.classes.begin * view.class_stride;
  for (int64_t row = block.rows.begin; row < block.rows.end;) {
    Run run = run_from(view, row);
    int64_t size = std::min(run.size, block.rows.end - row);
    Loop inner{size, view.row_dims.back().stride, 1};
    Loop outer{block.classes.size(), view.class_stride, pitch};
    if (classes_go_inside(inner, outer)) {
      std::swap(inner, outer);
    }
    for (int64_t i = 0; i < outer.size; ++i) {
      copy_loop<Format>(
          data + run.offset + i * outer.stride,
          buffer + i * outer.pitch,
          inner);
    }
    row += size;
    buffer += size;
  }
}

template <typename T>
void copy(const View& view, Block block, T* buffer, int64_t pitch) {
  switch (view.type) {
    case Type::float16:
      return copy_block<Float16>(view, block, buffer, pitch);
    case Type::bfloat16:
      return copy_block<BFloat16>(view, block, buffer, pitch);
    case Type::float32:
      return copy_block<Native<float>>(view, block, buffer, pitch);
    case Type::float64:
      return copy_block<Native<double>>(view, block, buffer, pitch);
  }
}

// In the buffer, rows are adjacent and classes are `pitch` apart.
template <typename T>
void read_block(const View& view, Block block, T* buffer, int64_t pitch = 1) {
  copy(view, block, buffer, pitch);
}

template <typename T>
void write_block(
    const View& view,
    Block block,
    const T* buffer,
    int64_t pitch) {
  copy(view, block, buffer, pitch);
}

inline void read_labels(const View& view, Range rows, int32_t* buffer) {
  copy_block<Native<int32_t>>(view, {rows}, buffer, 1);
}

} // namespace xent
