// The gradient: a few factors per row, then one read and one write per logit.

#include "plan.h"

namespace xent {
namespace {

struct Problem {
  const Rows& rows;
  const Statistics& statistics;
  const Terms& coefficients;
  const View& out;
};

// A number for each row of a band.
template <typename T>
struct PerRow {
  alignas(64) T values[kBand<T>] = {};

  // A missing array stays 0.
  void read(const View& view, Range rows) {
    if (view) {
      read_block(view, {rows}, values);
    }
  }

  Vector<T> from(int row) const {
    return load(values + row);
  }
};

// Before the soft-cap's slope, the gradient is `target` at the target and
// `softmax * exp(z - shift) - spread * q` elsewhere.
template <typename T>
class Factors {
 public:
  int32_t labels[kBand<T>];
  PerRow<T> shift, softmax, spread, target, ignored;

  void read(const Problem& p, Range rows) {
    read_labels(p.rows.labels, rows, labels);
    max_.read(p.statistics.max, rows);
    log_sum_.read(p.statistics.log_sum, rows);
    score_.read(p.statistics.score, rows);
    mass_.read(p.statistics.mass, rows);
    nll_.read(p.coefficients.nll, rows);
    spread_.read(p.coefficients.spread, rows);
    lse_squared_.read(p.coefficients.lse_squared, rows);
    for (int i = 0; i < rows.size(); i += kLanes<T>) {
      derive(i, p.rows.scale, bool(p.coefficients.lse_squared));
    }
    for (int i = 0; i < rows.size(); ++i) {
      ignored.values[i] = labels[i] == kIgnored;
      softmax.values[i] = labels[i] < kAbsent ? kNaN<T> : softmax.values[i];
    }
  }

 private:
  void derive(int i, T scale, bool has_lse_squared) {
    using V = Vector<T>;
    V top = larger(max_.from(i), score_.from(i));
    V rest = exp<T>((max_.from(i) - top) + log_sum_.from(i));
    V own = exp<T>(score_.from(i) - top);
    V total = rest + own;
    V pull = spread_.from(i) * mass_.from(i);
    if (has_lse_squared) {
      pull += 2 * lse_squared_.from(i) * (top + log<T>(total));
    }
    V nll = nll_.from(i);
    store(shift.values + i, top);
    store(softmax.values + i, (nll + pull) / total * scale);
    store(spread.values + i, spread_.from(i) * scale);
    // At the target, softmax - 1 is -rest / total, which does not cancel.
    store(target.values + i, (pull * own - nll * rest) / total * scale);
  }

  PerRow<T> max_, log_sum_, score_, mass_, nll_, spread_, lse_squared_;
};

template <typename T, Lanes L>
class Writer {
 public:
  explicit Writer(const Problem& problem)
      : problem_(problem), tile_(problem.rows) {}

  void write(Block block) {
    constexpr int kRows = Tile<T, L>::kRows, kClasses = Tile<T, L>::kClasses;
    factors_.read(problem_, block.rows);
    for (int64_t i = 0; i < block.rows.pieces(kRows); ++i) {
      Range rows = block.rows.piece(i, kRows);
      first_ = rows.begin - block.rows.begin;
      bool is_read = any_is_read(factors_.labels + first_, rows.size());
      for (int64_t j = 0; j < block.classes.pieces(kClasses); ++j) {
        tile_.move_to({rows, block.classes.piece(j, kClasses)});
        if (is_read) {
          differentiate();
        } else if (j == 0) {
          fill_unread();
        }
        tile_.write(problem_.out);
      }
    }
  }

 private:
  using V = Vector<T>;

  V lanes(const PerRow<T>& factor, int column) const {
    return L == Lanes::rows ? factor.from(column * kLanes<T>)
                            : splat(factor.values[first_]);
  }

  void differentiate() {
    tile_.read();
    for (int column = 0; column < tile_.columns(); ++column) {
      differentiate_column(column);
    }
    tile_.for_each_target(factors_.labels + first_, [&](int row, int i) {
      T slope = problem_.rows.softcap ? tile_.slope[i] : 1;
      tile_.z[i] = factors_.target.values[first_ + row] * slope;
    });
  }

  void differentiate_column(int column) {
    V shift = lanes(factors_.shift, column);
    V softmax = lanes(factors_.softmax, column);
    V spread = lanes(factors_.spread, column);
    auto ignored = lanes(factors_.ignored, column) != 0;
    bool mixed = bool(problem_.rows.mix), capped = bool(problem_.rows.softcap);
    Prefetcher prefetch = tile_.prefetcher(column);
    for (int level = 0, n = tile_.depth(); level < n; ++level) {
      prefetch(level);
      int i = tile_.at(column, level);
      V g = softmax * exp<T>(load(tile_.z + i) - shift);
      if (mixed) {
        g -= spread * load(tile_.q + i);
      }
      if (capped) {
        g *= load(tile_.slope + i);
      }
      store(tile_.z + i, L == Lanes::rows ? (ignored ? V{} : g) : g);
    }
  }

  void fill_unread() {
    for (int column = 0; column < tile_.columns(); ++column) {
      V g = lanes(factors_.ignored, column) != 0 ? V{} : splat(kNaN<T>);
      for (int level = 0, n = tile_.depth(); level < n; ++level) {
        store(tile_.z + tile_.at(column, level), g);
      }
    }
  }

  const Problem& problem_;
  Tile<T, L> tile_;
  Factors<T> factors_;
  int first_ = 0; // the tile's first row, within the band
};

template <typename T, Lanes L>
void run(const Problem& problem, int threads) {
  Plan plan(problem.rows, L, kBand<T>);
  plan.run(threads, [&](Range tasks) {
    Writer<T, L> writer(problem);
    for (int64_t i = tasks.begin; i < tasks.end; ++i) {
      writer.write(plan.task(i));
    }
  });
}

template <typename T>
void run(const Problem& problem, int threads) {
  if (choose_lanes(problem.rows) == Lanes::rows) {
    run<T, Lanes::rows>(problem, threads);
  } else {
    run<T, Lanes::classes>(problem, threads);
  }
}

} // namespace

void gradient(
    const Rows& rows,
    const Statistics& statistics,
    const Terms& coefficients,
    const View& out,
    int threads) {
  Problem problem{rows, statistics, coefficients, out};
  if (rows.logits.type == Type::float64) {
    run<double>(problem, threads);
  } else {
    run<float>(problem, threads);
  }
}

} // namespace xent
