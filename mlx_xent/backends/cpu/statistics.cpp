// Row statistics. Tiles, lanes and chunks all merge by one rule, in a tree, so
// that rounding errors grow with the logarithm of the row's length.

#include <array>

#include "plan.h"

namespace xent {
namespace {

// The statistics of some classes, lane by lane.
template <typename T>
struct Partial {
  Vector<T> max = splat(std::numeric_limits<T>::lowest());
  Vector<T> sum = {}, gap = {}, mass = {};

  Partial centred_on(Vector<T> top) const {
    Vector<T> rise = top - max;
    return {top, sum * exp<T>(-rise), gap + weigh<T>(mass, rise), mass};
  }

  // Merges all lanes of `row` into one lane of this.
  void set_lane(int lane, const Partial& row) {
    T top = fold_lanes<T>(row.max, [](T a, T b) { return larger(a, b); });
    Partial centred = row.centred_on(splat(top));
    max[lane] = top;
    sum[lane] = fold_lanes<T>(centred.sum, std::plus());
    gap[lane] = fold_lanes<T>(centred.gap, std::plus());
    mass[lane] = fold_lanes<T>(centred.mass, std::plus());
  }
};

// A lane for each row of a band.
template <typename T>
using Band = std::array<Partial<T>, kBand<T> / kLanes<T>>;

template <typename T>
Partial<T> merge(const Partial<T>& left, const Partial<T>& right) {
  Vector<T> top = larger(left.max, right.max);
  Partial<T> a = left.centred_on(top), b = right.centred_on(top);
  return {top, a.sum + b.sum, a.gap + b.gap, a.mass + b.mass};
}

template <typename T>
Band<T> merge(Band<T> left, const Band<T>& right) {
  for (size_t i = 0; i < left.size(); ++i) {
    left[i] = merge(left[i], right[i]);
  }
  return left;
}

template <typename F>
auto merge_tree(Range range, const F& leaf) -> decltype(leaf(0)) {
  if (range.size() == 1) {
    return leaf(range.begin);
  }
  int64_t middle = range.begin + range.size() / 2;
  auto left = merge_tree({range.begin, middle}, leaf);
  return merge(left, merge_tree({middle, range.end}, leaf));
}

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

template <typename T, Lanes L>
class Reducer {
 public:
  Reducer(const Rows& rows, const Statistics& out)
      : rows_(rows), score_(static_cast<T*>(out.score.data)), tile_(rows) {}

  // Also stores the scores of the targets that lie in the block.
  Band<T> reduce(Block block) {
    read_labels(rows_.labels, block.rows, labels_);
    if constexpr (L == Lanes::rows) {
      return any_is_read(labels_, block.rows.size()) ? reduce_band(block)
                                                     : Band<T>{};
    } else {
      Band<T> band;
      for (int i = 0; i < block.rows.size(); ++i) {
        if (labels_[i] >= kAbsent) {
          Block row{block.rows.piece(i, 1), block.classes};
          band[i / kLanes<T>].set_lane(i % kLanes<T>, reduce_row(row, i));
        }
      }
      return band;
    }
  }

 private:
  static constexpr int kClasses = Tile<T, L>::kClasses;

  Partial<T> reduce_row(Block row, int index) {
    return merge_tree({0, row.classes.pieces(kClasses)}, [&](int64_t i) {
      read({row.rows, row.classes.piece(i, kClasses)}, labels_ + index);
      return reduce_column(0);
    });
  }

  Band<T> reduce_band(Block block) {
    return merge_tree({0, block.classes.pieces(kClasses)}, [&](int64_t i) {
      read({block.rows, block.classes.piece(i, kClasses)}, labels_);
      Band<T> band;
      for (int column = 0; column < tile_.columns(); ++column) {
        band[column] = reduce_column(column);
      }
      return band;
    });
  }

  void read(Block block, const int32_t* labels) {
    tile_.move_to(block);
    tile_.read();
    tile_.for_each_target(labels, [&](int row, int position) {
      score_[block.rows.begin + row] = tile_.z[position];
      tile_.leave_out(position);
    });
  }

  // A NaN is left out of the maximum, and reaches the sum.
  Partial<T> reduce_column(int column) const {
    using V = Vector<T>;
    int n = tile_.depth();
    auto z = [&](int i) { return load(tile_.z + tile_.at(column, i)); };
    auto q = [&](int i) { return load(tile_.q + tile_.at(column, i)); };
    auto sum = [&](auto term) { return fold(n, V{}, std::plus(), term); };

    Partial<T> p;
    V top = p.max = fold(n, p.max, [](V a, V b) { return larger(a, b); }, z);
    Prefetcher prefetch = tile_.prefetcher(column);
    p.sum = sum([&](int i) {
      prefetch(i);
      return exp<T>(z(i) - top);
    });
    if (rows_.mix) {
      p.gap = sum([&](int i) { return weigh<T>(q(i), top - z(i)); });
      p.mass = sum(q);
    }
    return p;
  }

  const Rows& rows_;
  T* score_;
  Tile<T, L> tile_;
  int32_t labels_[kBand<T>];
};

// `score` holds a number only where the row's target was met.
template <typename T>
void finish_scores(
    const int32_t* labels,
    int count,
    int32_t classes,
    T* score) {
  for (int i = 0; i < count; ++i) {
    int32_t label = labels[i];
    T met = score[i] == kInf<T> ? kNaN<T> : score[i];
    T unmet = label == kAbsent ? -kInf<T> : label == kIgnored ? 0 : kNaN<T>;
    score[i] = label >= 0 && label < classes ? met : unmet;
  }
}

template <typename T>
void finish(
    const Rows& rows,
    Range range,
    const Band<T>& band,
    const Statistics& out) {
  int32_t labels[kBand<T>] = {};
  read_labels(rows.labels, range, labels);
  T* score = static_cast<T*>(out.score.data) + range.begin;
  finish_scores(labels, range.size(), rows.classes, score);

  T kinds[kBand<T>];
  std::copy_n(labels, kBand<T>, kinds);
  auto put = [&](const View& view, auto field) {
    T values[kBand<T>];
    Vector<T> unread = field(Partial<T>{});
    for (int i = 0; i < range.size(); i += kLanes<T>) {
      Vector<T> value = field(band[i / kLanes<T>]);
      store(values + i, load(kinds + i) < T(kAbsent) ? unread : value);
    }
    std::copy_n(values, range.size(), static_cast<T*>(view.data) + range.begin);
  };
  put(out.max, [](const Partial<T>& p) { return p.max; });
  put(out.log_sum, [](const Partial<T>& p) { return log<T>(p.sum); });
  if (rows.mix) {
    put(out.gap, [](const Partial<T>& p) { return p.gap; });
    put(out.mass, [](const Partial<T>& p) { return p.mass; });
  }
}

template <typename T, Lanes L>
void run(const Rows& rows, const Statistics& out, int threads) {
  Plan plan(rows, L, kBand<T>);
  // Only a plan with few bands has chunks, so this is small.
  std::vector<Band<T>> parts(plan.chunks > 1 ? plan.bands * plan.chunks : 0);
  plan.run(threads, [&](Range tasks) {
    Reducer<T, L> reducer(rows, out);
    for (int64_t i = tasks.begin; i < tasks.end; ++i) {
      Block block = plan.task(i);
      if (parts.empty()) {
        finish<T>(rows, block.rows, reducer.reduce(block), out);
      } else {
        parts[i] = reducer.reduce(block);
      }
    }
  });
  for (int64_t i = 0; i < int64_t(parts.size()); i += plan.chunks) {
    auto part = [&](int64_t j) { return parts[j]; };
    finish<T>(
        rows, plan.task(i).rows, merge_tree({i, i + plan.chunks}, part), out);
  }
}

template <typename T>
void run(const Rows& rows, const Statistics& out, int threads) {
  if (choose_lanes(rows) == Lanes::rows) {
    run<T, Lanes::rows>(rows, out, threads);
  } else {
    run<T, Lanes::classes>(rows, out, threads);
  }
}

} // namespace

void statistics(const Rows& rows, const Statistics& out, int threads) {
  if (rows.logits.type == Type::float64) {
    run<double>(rows, out, threads);
  } else {
    run<float>(rows, out, threads);
  }
}

} // namespace xent
