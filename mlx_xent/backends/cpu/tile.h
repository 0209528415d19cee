// A block of rows in the first-level cache, as z and q of ../interface.py.
// Whatever the inputs' types and strides, the arithmetic sees only vectors.

#pragma once

#include "plan.h"

namespace xent {

// Vectors down which each lane stays in one row.
template <typename T>
struct Column {
  Vector<T>* data;
  int64_t step;

  XENT_INLINE Vector<T>& operator[](int level) const {
    return data[level * step];
  }
};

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

// The tile is `columns` columns of `depth` vectors.
template <typename T>
class Tile {
 public:
  using V = Vector<T>;
  using Index = Vector<Int<T>>;

  Tile(const Call& call, const Plan& plan, const View& logits, Transform);

  // `row` is where the rows start in their band.
  XENT_INLINE void move_to(Range rows, Range classes, int row) {
    block_ = {rows, classes};
    row_ = row;
    columns = by_row_ ? rows.pieces(kLanes<T>) : 1;
    depth = by_row_ ? classes.size() : classes.pieces(kLanes<T>);
  }

  void read();

  // Stores the gradient that has replaced z, times the soft-cap's slope.
  // Ignored rows get 0, and invalid ones NaN.
  void write(const View& out, const Labels<T>& labels);

  Prefetcher prefetcher(int column) const {
    return {ahead_.address + column * ahead_per_column_, ahead_.step};
  }

  Column<T> z(int column) {
    return {z_.data() + column, step_};
  }

  // With a mix.
  Column<T> q(int column) {
    return {q_.data() + column, step_};
  }

  // For each lane of a column, its row's number.
  template <typename U>
  Vector<U> lanes(const PerRow<U>& numbers, int column) const {
    return by_row_ ? numbers.columns[column] : splat(numbers.data()[row_]);
  }

  // For each lane, the class that it holds at `level`.
  Index classes(Index level) const {
    Int<T> first = block_.classes.begin;
    return first +
        (by_row_ ? level : level * kLanes<T> + lane_numbers<Int<T>>());
  }

  // Calls f(level, is_target) wherever a lane may hold its row's target.
  template <typename F>
  XENT_INLINE void for_each_target(const Labels<T>& labels, int column, F f) {
    Index target = lanes(labels, column) - Int<T>(block_.classes.begin);
    if (by_row_) {
      for (int level = 0, n = depth; level < n; ++level, target -= 1) {
        f(level, target == 0);
      }
    } else if (Int<T> i = target[0]; i >= 0 && i < block_.classes.size()) {
      f(i / kLanes<T>, lane_numbers<Int<T>>() == i % kLanes<T>);
    }
  }

  int columns = 0, depth = 0;

 private:
  template <typename F>
  void for_each_vector(F f);
  bool is_transposed(const View& view) const;
  void read(const View& view, std::vector<V>& buffer);
  void read_weights();
  void look_ahead();

  const Call& call_;
  const View& logits_;
  Transform transform_;
  bool by_row_;
  int step_; // from one level to the next, in vectors
  std::vector<V> z_, q_, slope_, class_weights_;
  std::vector<V> staged_; // the block row after row, before it is transposed
  T mix_[2] = {};
  Block block_ = {};
  int row_ = 0;
  Prefetcher ahead_ = {};
  int64_t ahead_per_column_ = 0;
};

// Calls `writer.start(rows)` for each band, then `writer.write(rows, classes,
// row)` for each of its tiles, as for `Tile::move_to`.
template <typename Writer>
void write_tiles(const Call& call, const Plan& plan) {
  plan.run([&](Range tasks) {
    Writer writer(call, plan);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      auto [rows, classes] = plan.task(task);
      writer.start(rows);
      int64_t count = rows.pieces(plan.tile_rows);
      int64_t tiles = classes.pieces(plan.tile_classes);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < tiles; ++j) {
          writer.write(
              rows.piece(i, plan.tile_rows),
              classes.piece(j, plan.tile_classes),
              i * plan.tile_rows);
        }
      }
    }
  });
}

} // namespace xent
