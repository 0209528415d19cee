// Reduces rows. Tiles, lanes and chunks all merge by one rule, in a tree, so
// that rounding errors grow with the logarithm of the row's length.
//
// A `Partial` is a struct of vectors that stands for some classes, lane by
// lane: for none by default. `merge(a, b)` joins two of them.

#pragma once

#include <array>
#include <bit>

#include "tile.h"

namespace xent {

// Combines term(0) to term(n - 1) in four chains, for speed and for accuracy.
template <typename V, typename F, typename G>
XENT_INLINE V fold(int n, V start, F combine, G term) {
  V a = start, b = start, c = start, d = start;
  int i = 0;
  for (; i + 4 <= n; i += 4) {
    a = combine(term(i), a);
    b = combine(term(i + 1), b);
    c = combine(term(i + 2), c);
    d = combine(term(i + 3), d);
  }
  for (; i < n; ++i) {
    a = combine(term(i), a);
  }
  return combine(combine(a, b), combine(c, d));
}

// A NaN is left out of the maximum, and reaches the sums.
template <typename T>
XENT_INLINE Vector<T> column_max(Column<T> z, int depth) {
  auto max = [](Vector<T> a, Vector<T> b) { return larger(a, b); };
  return fold(depth, splat(kLowest<T>), max, [&](int i) { return z[i]; });
}

// N sums at once, of the arrays term(0) to term(n - 1), in short runs.
template <typename T, size_t N, typename F>
XENT_INLINE std::array<Vector<T>, N> column_sums(int n, F term) {
  std::array<Vector<T>, N> sums = {};
  for (int first = 0; first < n; first += 8) {
    std::array<Vector<T>, N> run = {};
    for (int i = first, end = std::min(first + 8, n); i < end; ++i) {
      std::array<Vector<T>, N> terms = term(i);
#pragma GCC unroll 4
      for (size_t k = 0; k < N; ++k) {
        run[k] += terms[k];
      }
    }
#pragma GCC unroll 4
    for (size_t k = 0; k < N; ++k) {
      sums[k] += run[k];
    }
  }
  return sums;
}

// Merges `count` leaves of `width` partials each, pairwise, into `out`.
template <typename Partial, typename F>
void merge_tree(
    int64_t count,
    int width,
    Partial* out,
    std::vector<Partial>& stack,
    F leaf) {
  size_t needed = std::bit_width(uint64_t(count)) * width;
  stack.resize(std::max(stack.size(), needed));
  auto at = [&](int level) {
    return level ? &stack[(level - 1) * width] : out;
  };
  int level = 0;
  for (int64_t i = 1; i <= count; ++i, ++level) {
    leaf(i - 1, at(level));
    // Each trailing zero of i completes a pair.
    for (int64_t j = i; level > 0 && (j % 2 == 0 || i == count); j /= 2) {
      Partial *right = at(level), *left = at(--level);
      for (int k = 0; k < width; ++k) {
        left[k] = merge(left[k], right[k]);
      }
    }
  }
}

// Lane i of the result merges all lanes of rows[i]. Overwrites the rows.
template <typename T, typename Partial>
Partial merge_lanes(Partial* rows, int count) {
  for (int width = 1; width < kLanes<T>; width *= 2, count = (count + 1) / 2) {
    for (int i = 0; i < count; i += 2) {
      using Fields = std::array<Vector<T>, sizeof(Partial) / kVectorBytes>;
      auto a = std::bit_cast<Fields>(rows[i]);
      auto b = std::bit_cast<Fields>(rows[std::min(i + 1, count - 1)]);
      Fields even, odd;
#pragma GCC unroll 8
      for (size_t k = 0; k < even.size(); ++k) {
        even[k] = every_other<T, 0>(a[k], b[k]);
        odd[k] = every_other<T, 1>(a[k], b[k]);
      }
      rows[i / 2] =
          merge(std::bit_cast<Partial>(even), std::bit_cast<Partial>(odd));
    }
  }
  return rows[0];
}

// A `Reducer` has `labels`, and is called with
//   start(rows)                      before a band,
//   reduce(rows, classes, row, out)  for each tile, to give a partial per
//   column, finish(rows, partials)           with a lane for each row of the
//   band.
// The lanes of rows that are not read may hold anything.
template <typename T, typename Reducer, typename... Extra>
void reduce_rows(const Call& call, const Plan& plan, Extra&... extra) {
  using Partial = typename Reducer::Partial;
  // Only a plan with few bands has chunks, so this is small.
  int width = plan.task(0).rows.pieces(kLanes<T>);
  std::vector<Partial> parts(
      plan.chunks > 1 ? plan.bands * plan.chunks * width : 0);

  plan.run([&](Range tasks) {
    Reducer reducer(call, plan, extra...);
    std::vector<Partial> stack, whole(width), group(kLanes<T>);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      Block block = plan.task(task);
      Partial* band = parts.empty() ? whole.data() : &parts[task * width];
      reducer.start(block.rows);
      int count = block.rows.pieces(plan.tile_rows);
      int64_t tiles = block.classes.pieces(plan.tile_classes);
      for (int i = 0; i < count; ++i) {
        Range rows = block.rows.piece(i, plan.tile_rows);
        int columns = rows.pieces(kLanes<T>), lane = i % kLanes<T>;
        if (reducer.labels.count_read(i, rows.size())) {
          auto tile = [&](int64_t j, Partial* out) {
            Range classes = block.classes.piece(j, plan.tile_classes);
            reducer.reduce(rows, classes, i, out);
          };
          Partial* out = plan.by_row ? band : &group[lane];
          merge_tree(tiles, columns, out, stack, tile);
        }
        if (!plan.by_row && (lane + 1 == kLanes<T> || i + 1 == count)) {
          band[i / kLanes<T>] = merge_lanes<T>(group.data(), lane + 1);
        }
      }
      if (parts.empty()) {
        reducer.finish(block.rows, band);
      }
    }
  });

  if (!parts.empty()) {
    Reducer reducer(call, plan, extra...);
    std::vector<Partial> stack, whole(width);
    for (int64_t task = 0; task < plan.bands * plan.chunks;
         task += plan.chunks) {
      auto part = [&](int64_t j, Partial* out) {
        std::copy_n(&parts[(task + j) * width], width, out);
      };
      Range rows = plan.task(task).rows;
      reducer.start(rows);
      merge_tree(plan.chunks, width, whole.data(), stack, part);
      reducer.finish(rows, whole.data());
    }
  }
}

} // namespace xent
