// A block of rows in the first-level cache, as z and q of ../interface.py.
// Whatever the inputs' types and strides, the arithmetic sees only vectors.

#pragma once

#include "copy.h"
#include "simd.h"

namespace xent {

// What the lanes of a vector hold.
enum class Lanes {
  classes, // of one row: for long rows whose classes are close in memory
  rows, // at one class: for short rows, and for a strided class axis
};

// The most rows that are handled together.
template <typename T>
constexpr int kBand = 1024 / sizeof(T);

// Where a later tile's logits are likely to lie. Asking for them during the
// arithmetic keeps the memory busy; a wrong guess is harmless.
struct Prefetcher {
  uintptr_t address;
  int64_t step;

  XENT_INLINE void operator()(int level) const {
    __builtin_prefetch(
        reinterpret_cast<const void*>(address + level * step), 0, 2);
  }
};

// The tile is `columns()` columns of `depth()` vectors. Down a column, each
// lane stays in one row.
template <typename T, Lanes L>
class Tile {
 public:
  static constexpr bool kByRow = L == Lanes::rows;
  static constexpr int kRows = kByRow ? kBand<T> : 1;
  static constexpr int kClasses = kByRow ? 16 : 64 * kLanes<T>;
  // The extra vector keeps a column out of a single cache set.
  static constexpr int kPitch = kByRow ? kRows + kLanes<T> : 1;
  static constexpr int kStep = kByRow ? kPitch : kLanes<T>;
  static constexpr int kSize = kClasses * kPitch;

  alignas(64) T z[kSize] = {};
  alignas(64) T q[kSize] = {}; // with a mix
  alignas(64) T slope[kSize] = {}; // of the soft-cap, if there is one

  explicit Tile(const Rows& rows) : rows_(rows) {
    if (rows.mix) {
      read_block(rows.mix, {{0, 1}, {0, 2}}, mix_);
    }
  }

  void move_to(Block block) {
    block_ = block;
  }

  int columns() const {
    return kByRow ? block_.rows.pieces(kLanes<T>) : 1;
  }

  int depth() const {
    return kByRow ? block_.classes.size() : block_.classes.pieces(kLanes<T>);
  }

  static int at(int column, int level) {
    return column * kLanes<T> + level * kStep;
  }

  Prefetcher prefetcher(int column) const {
    const View& logits = rows_.logits;
    int64_t row_stride = logits.row_dims.back().stride;
    int64_t offset = run_from(logits, block_.rows.begin).offset;
    int64_t step = logits.class_stride * (kByRow ? 1 : kLanes<T>);
    if (!kByRow) {
      offset += (block_.classes.begin + 2 * kClasses) * logits.class_stride;
    } else if (block_.classes.end < rows_.classes) {
      offset += block_.classes.end * step + column * kLanes<T> * row_stride;
    } else {
      offset += (kRows + column * kLanes<T>)*row_stride;
    }
    int size = size_of(logits.type);
    return {
        reinterpret_cast<uintptr_t>(logits.data) + offset * size, step * size};
  }

  void read() {
    read_block(rows_.logits, block_, z, kPitch);
    if (rows_.scale != 1 || rows_.softcap) {
      transform();
    }
    if (rows_.mix) {
      read_weights();
    }
    if constexpr (!kByRow) {
      for (int i = block_.classes.size(); i % kLanes<T> != 0; ++i) {
        leave_out(i);
      }
    }
  }

  // Stores what has replaced z.
  void write(const View& out) const {
    write_block(out, block_, z, kPitch);
  }

  void leave_out(int position) {
    z[position] = -kInf<T>;
    q[position] = 0;
  }

  // Calls f(row, position) for each target in the tile. Rows count from its
  // first.
  template <typename F>
  void for_each_target(const int32_t* labels, F f) const {
    // Listed first, since a branch on each label would be unpredictable.
    int hits[kRows];
    int count = 0;
    auto [begin, end] = block_.classes;
    for (int row = 0; row < block_.rows.size(); ++row) {
      hits[count] = row;
      count += (labels[row] >= begin) & (labels[row] < end);
    }
    for (int i = 0; i < count; ++i) {
      f(hits[i], hits[i] + (labels[hits[i]] - begin) * kPitch);
    }
  }

 private:
  template <typename F>
  XENT_INLINE void for_each_vector(F f) {
    for (int column = 0, n = columns(), m = depth(); column < n; ++column) {
      for (int level = 0; level < m; ++level) {
        f(at(column, level));
      }
    }
  }

  // Not inlined, so that z is rounded once and for all. Fused into
  // `scale * x - max`, the product would leave a remainder at the maximum.
  __attribute__((noinline)) void transform() {
    T scale = rows_.scale;
    if (!rows_.softcap) {
      for_each_vector([&](int i) { store(z + i, load(z + i) * scale); });
      return;
    }
    T cap = *rows_.softcap;
    T factor = rows_.scale / *rows_.softcap;
    for_each_vector([&](int i) {
      Tanh<T> tanh(load(z + i) * factor);
      store(z + i, tanh.value * cap);
      store(slope + i, tanh.slope);
    });
  }

  void read_weights() {
    Vector<T> keep = splat(mix_[0]), uniform = splat(mix_[1]);
    bool weighted = bool(rows_.class_weights);
    if (weighted) {
      read_block(rows_.class_weights, block_, class_weights_, kPitch);
    }
    auto put = [&](int i, Vector<T> mixed) {
      store(q + i, weighted ? mixed * load(class_weights_ + i) : mixed);
    };
    if (rows_.probabilities) {
      read_block(rows_.probabilities, block_, q, kPitch);
      for_each_vector([&](int i) { put(i, keep * load(q + i) + uniform); });
    } else {
      for_each_vector([&](int i) { put(i, uniform); });
    }
  }

  alignas(64) T class_weights_[kSize] = {};
  const Rows& rows_;
  Block block_ = {};
  T mix_[2] = {};
};

inline bool any_is_read(const int32_t* labels, int count) {
  return std::any_of(
      labels, labels + count, [](int32_t label) { return label >= kAbsent; });
}

} // namespace xent
