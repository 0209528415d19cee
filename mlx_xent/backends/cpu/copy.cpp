#include "copy.h"

#include <cstdlib>
#include <type_traits>

#include "formats.h"

namespace xent {
namespace {

// One loop of a copy: its length, and its step in the array and in the buffer.
struct Loop {
  int64_t size, stride, pitch;
};

// A const buffer is the source; any other is the destination.
template <typename Format, typename T>
void copy_loop(
    void* data,
    T* __restrict buffer,
    int64_t size,
    int64_t stride,
    int64_t pitch) {
  auto* __restrict array = static_cast<typename Format::Stored*>(data);
  auto run = [&](int64_t stride, int64_t pitch) __attribute__((always_inline)) {
    for (int64_t i = 0; i < size; ++i) {
      if constexpr (std::is_const_v<T>) {
        array[i * stride] = Format::encode(buffer[i * pitch]);
      } else {
        buffer[i * pitch] = Format::decode(array[i * stride]);
      }
    }
  };
  // With constant steps, the compiler vectorizes the loop.
  if (stride == 1 && pitch == 1) {
    run(1, 1);
  } else if (!std::is_const_v<T> && stride == 0 && pitch == 1) {
    run(0, 1);
  } else {
    run(stride, pitch);
  }
}

template <typename T>
auto loop_for(Type type) {
  if constexpr (std::is_integral_v<T>) {
    return type == Type::int64 ? copy_loop<Native<int64_t>, T>
                               : copy_loop<Native<int32_t>, T>;
  } else {
    return type == Type::float16 ? copy_loop<Float16, T>
        : type == Type::bfloat16 ? copy_loop<BFloat16, T>
        : type == Type::float64  ? copy_loop<Native<double>, T>
                                 : copy_loop<Native<float>, T>;
  }
}

// The inner loop should be long, and should not touch a page per element.
bool classes_go_inside(Loop rows, Loop classes) {
  if (rows.size < 8 || classes.size < 8) {
    return classes.size > rows.size;
  }
  return std::abs(rows.stride) > 64 * std::abs(classes.stride) ||
      (classes.stride == 1 && classes.pitch == 1);
}

template <typename T>
void copy(const View& view, const Block& block, T* buffer, Pitch pitch) {
  auto loop = loop_for<T>(view.type);
  for (int64_t row = block.rows.begin; row < block.rows.end;) {
    Run run = run_from(view, row);
    int64_t first = run.offset + block.classes.begin * view.class_stride;
    int64_t size = std::min(run.size, block.rows.end - row);
    Loop inner{size, view.row_dims.back().stride, pitch.rows};
    Loop outer{block.classes.size(), view.class_stride, pitch.classes};
    if (inner.stride == outer.size * outer.stride &&
        inner.pitch == outer.size * outer.pitch) {
      // Each row starts where the last one ends.
      inner = {size * outer.size, outer.stride, outer.pitch};
      outer.size = 1;
    } else if (classes_go_inside(inner, outer)) {
      std::swap(inner, outer);
    }
    for (int64_t i = 0; i < outer.size; ++i) {
      int64_t offset = (first + i * outer.stride) * view.item_size;
      loop(
          static_cast<char*>(view.data) + offset,
          buffer + i * outer.pitch,
          inner.size,
          inner.stride,
          inner.pitch);
    }
    row += size;
    buffer += size * pitch.rows;
  }
}

} // namespace

template <typename T>
void read_block(const View& view, const Block& block, T* buffer, Pitch pitch) {
  copy(view, block, buffer, pitch);
}

template <typename T>
void write_block(
    const View& view,
    const Block& block,
    const T* buffer,
    Pitch pitch) {
  copy(view, block, buffer, pitch);
}

#define XENT_INSTANTIATE(T)                                       \
  template void read_block(const View&, const Block&, T*, Pitch); \
  template void write_block(const View&, const Block&, const T*, Pitch);

XENT_INSTANTIATE(float)
XENT_INSTANTIATE(double)
XENT_INSTANTIATE(int32_t)
XENT_INSTANTIATE(int64_t)

} // namespace xent
