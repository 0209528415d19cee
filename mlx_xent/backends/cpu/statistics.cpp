// Row statistics, in one read, and with a formula the loss.

#include "loss.h"
#include "reduce.h"

namespace xent {
namespace {

template <typename T>
struct Sums {
  using V = Vector<T>;
  using Index = Vector<Int<T>>;

  V max = splat(kLowest<T>);
  V sum = {}, qz_sum = {}, q_sum = {}, pz_sum = {};
  V score = {}; // 0 until the target is met
  Index argmax = splat<Int<T>>(kNoClass);

  XENT_INLINE Sums centred_on(V top) const {
    V rise = top - max, decay = exp<T>(-rise);
    return {
        top,
        decay * sum,
        qz_sum + weigh(q_sum, rise),
        q_sum,
        decay * pz_sum + weigh(decay * sum, rise),
        score,
        max == top ? argmax : splat<Int<T>>(kNoClass)};
  }
};

template <typename T>
Sums<T> merge(const Sums<T>& left, const Sums<T>& right) {
  Vector<T> top = larger(left.max, right.max);
  Sums<T> a = left.centred_on(top), b = right.centred_on(top);
  return {
      top,
      a.sum + b.sum,
      a.qz_sum + b.qz_sum,
      a.q_sum + b.q_sum,
      a.pz_sum + b.pz_sum,
      a.score + b.score,
      a.argmax < b.argmax ? a.argmax : b.argmax};
}

// Over the rows of a band.
struct Total {
  double loss = 0, count = 0;
};

template <typename T>
class Reducer {
 public:
  using Partial = Sums<T>;
  Labels<T> labels;

  Reducer(const Call& call, const Plan& plan, std::vector<Total>& totals)
      : call_(call),
        plan_(plan),
        totals_(totals),
        tile_(call, plan, call.logits, call.transform),
        weights_(call) {}

  void start(Range rows) {
    read_labels(call_, rows, labels);
  }

  void reduce(Range rows, Range classes, int row, Partial* out) {
    tile_.move_to(rows, classes, row);
    tile_.read();
    for (int column = 0; column < tile_.columns; ++column) {
      reduce_column(column, out[column]);
    }
  }

  void finish(Range rows, const Partial* band) {
    Statistics found[kColumns];
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      const Partial& p = band[i];
      Index label = labels[i];
      auto unread = label < kAbsent;
      V met = p.score == kInf<T> ? splat(kNaN<T>) : p.score;
      V unmet = label == kAbsent ? splat(-kInf<T>)
          : label == kIgnored    ? V{}
                                 : splat(kNaN<T>);
      found[i] = {
          unread ? splat(kLowest<T>) : p.max,
          log<T>(unread ? V{} : p.sum),
          label >= 0 && label < Int<T>(call_.classes) ? met : unmet,
          unread ? V{} : p.qz_sum,
          unread ? V{} : p.q_sum,
          unread ? V{} : p.pz_sum};
    }
    auto put = [&](const View& out, V Statistics::* field) {
      write_per_row<T>(out, rows, [&](int i) { return found[i].*field; });
    };
    put(call_.max, &Statistics::maxval);
    put(call_.log_sum, &Statistics::log_sum);
    put(call_.score, &Statistics::score);
    put(call_.qz_sum, &Statistics::qz_sum);
    put(call_.q_sum, &Statistics::q_sum);
    put(call_.pz_sum, &Statistics::pz_sum);
    write_per_row<Int<T>>(call_.argmax, rows, [&](int i) {
      return labels[i] < kAbsent ? splat<Int<T>>(kNoClass) : band[i].argmax;
    });
    if (call_.has_formula) {
      apply_formula(rows, found);
    }
  }

 private:
  using V = Vector<T>;
  using Index = Vector<Int<T>>;

  struct Statistics {
    V maxval, log_sum, score, qz_sum, q_sum, pz_sum;
  };

  void apply_formula(Range rows, const Statistics* found) {
    weights_.read(call_, rows, labels);
    V losses[kColumns], loss = {}, count = {};
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      losses[i] =
          row_loss<V>(weights_.formula, found[i], weights_.coefficients(i));
      loss += losses[i];
      count += weights_.share[i];
    }
    write_per_row<T>(call_.loss, rows, [&](int i) { return losses[i]; });
    if (call_.total) {
      Total total;
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        total.loss += loss[lane];
        total.count += count[lane];
      }
      totals_[rows.begin / plan_.band] = total;
    }
  }

  XENT_INLINE void reduce_column(int column, Partial& p) {
    int n = tile_.depth;
    Column<T> z = tile_.z(column);
    V score = {};
    tile_.for_each_target(labels, column, [&](int i, Index is_target) {
      score = is_target ? z[i] : score;
      z[i] = is_target ? splat(-kInf<T>) : z[i];
    });
    V top = column_max(z, n);
    p = {.max = top, .score = score};

    Prefetcher prefetch = tile_.prefetcher(column);
    if (call_.pz_sum) {
      auto sums = column_sums<T, 2>(n, [&](int i) {
        prefetch(i);
        V x = Exponential<T>::clamp(z[i] - top), weight = exp<T>(x);
        return std::array{weight, weight * -x};
      });
      p.sum = sums[0];
      p.pz_sum = sums[1];
    } else {
      p.sum = fold(n, V{}, std::plus(), [&](int i) {
        prefetch(i);
        return exp<T>(z[i] - top);
      });
    }
    if (call_.mix) {
      Column<T> q = tile_.q(column);
      tile_.for_each_target(labels, column, [&](int i, Index is_target) {
        q[i] = is_target ? V{} : q[i];
      });
      auto sums = column_sums<T, 2>(
          n, [&](int i) { return std::array{weigh(q[i], top - z[i]), q[i]}; });
      p.qz_sum = sums[0];
      p.q_sum = sums[1];
    }
    if (call_.argmax) {
      Index first = splat<Int<T>>(-1), level = splat<Int<T>>(n - 1);
      for (int i = n - 1; i >= 0; --i, level -= 1) {
        first = z[i] == top ? level : first;
      }
      p.argmax = first < 0 ? p.argmax : tile_.classes(first);
    }
  }

  const Call& call_;
  const Plan& plan_;
  std::vector<Total>& totals_;
  Tile<T> tile_;
  Weights<T> weights_;
};

template <typename T>
void run(const Call& call) {
  Plan plan(call, sizeof(T));
  std::vector<Total> totals(call.total ? plan.bands : 0);
  reduce_rows<T, Reducer<T>>(call, plan, totals);
  // Summed in order, so that it does not matter which thread took which band.
  double loss = 0, count = 0;
  for (const Total& total : totals) {
    loss += total.loss;
    count += total.count;
  }
  if (call.count) {
    *static_cast<T*>(call.count.data) = count;
    loss = mean_of(loss, count);
  }
  if (call.total) {
    *static_cast<T*>(call.total.data) = loss;
  }
}

} // namespace

void statistics(const Call& call) {
  call.is_double() ? run<double>(call) : run<float>(call);
}

} // namespace xent
