// The gradient: a few factors per row, then one read and one write per logit.

#include "loss.h"
#include "tile.h"

namespace xent {
namespace {

// With x = z - shift, and before the soft-cap's slope, the gradient is
// `exp(x) * (softmax - entropy * (x + mean)) - spread * q`, or `target`.
template <typename T>
struct Factors {
  PerRow<T> shift, softmax, entropy, mean, spread, target;

  explicit Factors(const Call& call) : weights_(call) {}

  void read(const Call& call, Range rows, Labels<T>& labels) {
    max_.read(call.max, rows);
    log_sum_.read(call.log_sum, rows);
    score_.read(call.score, rows);
    q_sum_.read(call.q_sum, rows);
    pz_sum_.read(call.pz_sum, rows);
    nll_.read(call.nll, rows);
    spread_.read(call.spread, rows);
    lse_squared_.read(call.lse_squared, rows);
    lse_.read(call.lse, rows);
    entropy_.read(call.entropy, rows);
    if (call.has_formula) {
      apply_formula(call, rows, labels);
    }
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      derive(call, i);
    }
  }

 private:
  void apply_formula(const Call& call, Range rows, Labels<T>& labels) {
    weights_.read(call, rows, labels);
    cotangent_.read(call.cotangent, rows);
    T count = 1;
    if (call.count) {
      read_block(call.count, {{0, 1}}, &count);
    }
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      weights_.weight[i] *= count == 0 ? Vector<T>{} : cotangent_[i] / count;
      auto [nll, spread, lse_squared] = weights_.coefficients(i);
      nll_[i] = nll;
      spread_[i] = spread;
      lse_squared_[i] = lse_squared;
    }
  }

  XENT_INLINE void derive(const Call& call, int i) {
    using V = Vector<T>;
    V top = shift[i] = larger(max_[i], score_[i]);
    V rise = top - max_[i], below = top - score_[i];
    V rest = exp<T>(log_sum_[i] - rise), own = exp<T>(-below);
    V total = rest + own, inverse = 1 / total;
    V d_lse = lse_[i] + spread_[i] * q_sum_[i];
    if (call.lse_squared || call.z_loss != 0) {
      d_lse += 2 * lse_squared_[i] * (top + log<T>(total));
    }
    // At the target, softmax - 1 is -rest / total, which does not cancel.
    V at_target = d_lse * own - nll_[i] * rest;
    T scale = call.transform.scale;
    if (call.entropy) {
      V pz_sum = exp<T>(-rise) * pz_sum_[i] + weigh(rest, rise);
      mean[i] = (pz_sum + weigh(own, below)) * inverse;
      entropy[i] = entropy_[i] * inverse * scale;
      at_target += entropy_[i] * weigh(own, below - mean[i]);
    }
    softmax[i] = (nll_[i] + d_lse) * inverse * scale;
    spread[i] = spread_[i] * scale;
    target[i] = at_target * inverse * scale;
  }

  PerRow<T> max_, log_sum_, score_, q_sum_, pz_sum_;
  PerRow<T> nll_, spread_, lse_squared_, lse_, entropy_, cotangent_;
  Weights<T> weights_;
};

template <typename T>
class Writer {
 public:
  Writer(const Call& call, const Plan& plan)
      : call_(call),
        tile_(call, plan, call.logits, call.transform),
        factors_(call) {}

  void start(Range rows) {
    read_labels(call_, rows, labels_);
    factors_.read(call_, rows, labels_);
  }

  void write(Range rows, Range classes, int row) {
    tile_.move_to(rows, classes, row);
    if (labels_.count_read(row, rows.size())) {
      tile_.read();
      for (int column = 0; column < tile_.columns; ++column) {
        differentiate(column);
      }
    }
    tile_.write(call_.gradient, labels_);
  }

 private:
  using V = Vector<T>;

  XENT_INLINE void differentiate(int column) {
    auto factor = [&](const PerRow<T>& f) { return tile_.lanes(f, column); };
    V shift = factor(factors_.shift), softmax = factor(factors_.softmax);
    Column<T> z = tile_.z(column);
    Prefetcher prefetch = tile_.prefetcher(column);
    int n = tile_.depth;
    if (call_.entropy) {
      V entropy = factor(factors_.entropy), mean = factor(factors_.mean);
      for (int i = 0; i < n; ++i) {
        prefetch(i);
        V x = Exponential<T>::clamp(z[i] - shift);
        z[i] = exp<T>(x) * (softmax - entropy * (x + mean));
      }
    } else {
      for (int i = 0; i < n; ++i) {
        prefetch(i);
        z[i] = softmax * exp<T>(z[i] - shift);
      }
    }
    if (call_.mix) {
      V spread = factor(factors_.spread);
      Column<T> q = tile_.q(column);
      for (int i = 0; i < n; ++i) {
        z[i] -= spread * q[i];
      }
    }
    V target = factor(factors_.target);
    tile_.for_each_target(labels_, column, [&](int i, auto is_target) {
      z[i] = is_target ? target : z[i];
    });
  }

  const Call& call_;
  Tile<T> tile_;
  Labels<T> labels_;
  Factors<T> factors_;
};

template <typename T>
void run(const Call& call) {
  write_tiles<Writer<T>>(call, Plan(call, sizeof(T)));
}

} // namespace

void gradient(const Call& call) {
  call.is_double() ? run<double>(call) : run<float>(call);
}

} // namespace xent
