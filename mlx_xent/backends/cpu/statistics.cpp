// Row statistics, in one read.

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
        qz_sum + weigh<T>(q_sum, rise),
        q_sum,
        decay * pz_sum + weigh<T>(decay * sum, rise),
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

template <typename T>
class Reducer {
 public:
  using Partial = Sums<T>;
  Labels<T> labels;

  Reducer(const Call& call, const Plan& plan)
      : call_(call), tile_(call, plan, call.logits, call.transform) {}

  void start(Range rows) {
    labels.read(call_, rows);
  }

  void reduce(Block block, int row, Partial* out) {
    tile_.move_to(block, row);
    tile_.read();
    for (int column = 0; column < tile_.columns; ++column) {
      out[column] = reduce_column(column);
    }
  }

  void finish(Range rows, Partial* band) {
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      Partial &p = band[i], none;
      Index label = labels[i];
      auto unread = label < kAbsent;
      V met = p.score == kInf<T> ? splat(kNaN<T>) : p.score;
      V unmet = label == kAbsent ? splat(-kInf<T>)
          : label == kIgnored    ? V{}
                                 : splat(kNaN<T>);
      p.max = unread ? none.max : p.max;
      p.sum = log<T>(unread ? V{} : p.sum);
      p.qz_sum = unread ? V{} : p.qz_sum;
      p.q_sum = unread ? V{} : p.q_sum;
      p.pz_sum = unread ? V{} : p.pz_sum;
      p.score = (label >= 0) & (label < Int<T>(call_.classes)) ? met : unmet;
      p.argmax = unread ? none.argmax : p.argmax;
    }
    auto put = [&](const View& out, V Partial::* field) {
      write_per_row<T>(out, rows, [&](int i) { return band[i].*field; });
    };
    put(call_.max, &Partial::max);
    put(call_.log_sum, &Partial::sum);
    put(call_.score, &Partial::score);
    put(call_.qz_sum, &Partial::qz_sum);
    put(call_.q_sum, &Partial::q_sum);
    put(call_.pz_sum, &Partial::pz_sum);
    write_per_row<Int<T>>(
        call_.argmax, rows, [&](int i) { return band[i].argmax; });
  }

 private:
  using V = Vector<T>;
  using Index = Vector<Int<T>>;

  XENT_INLINE Partial reduce_column(int column) {
    Partial p;
    int n = tile_.depth;
    Column<T> z = tile_.z(column);
    tile_.for_each_target(labels, column, [&](int i, Index is_target) {
      p.score = is_target ? z[i] : p.score;
      z[i] = is_target ? splat(-kInf<T>) : z[i];
    });
    V top = p.max = column_max(z, n);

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
      auto sums = column_sums<T, 2>(n, [&](int i) {
        return std::array{weigh<T>(q[i], top - z[i]), q[i]};
      });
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
    return p;
  }

  const Call& call_;
  Tile<T> tile_;
};

template <typename T>
void run(const Call& call) {
  reduce_rows<T, Reducer<T>>(call, Plan(call, sizeof(T)));
}

} // namespace

void statistics(const Call& call) {
  call.is_double() ? run<double>(call) : run<float>(call);
}

} // namespace xent
