// KL and JS of a student's softmax q and a teacher's p, and their gradients.
//
// The first read finds both normalizers, and with them KL. A second read is for
// JS, and for the rows in which that KL would cancel or overflow.

#include <cmath>

#include "loss.h"
#include "reduce.h"

namespace xent {
namespace {

// What the first read leaves as the value of a row that needs the second.
constexpr int kUnknown = -1;

template <typename T>
struct Sides {
  const Call& call;
  Tile<T> student, teacher;
  Labels<T> labels;

  Sides(const Call& call, const Plan& plan)
      : call(call),
        student(call, plan, call.logits, call.transform),
        teacher(call, plan, call.teacher, call.teacher_transform) {}

  void move_to(Range rows, Range classes, int row) {
    student.move_to(rows, classes, row);
    teacher.move_to(rows, classes, row);
  }

  void read() {
    student.read();
    teacher.read();
  }
};

// With a = teacher's z - teacher_max and b = student's z - student_max.
template <typename T>
struct Sums {
  Vector<T> student_max = splat(kLowest<T>), teacher_max = student_max;
  Vector<T> q_sum = {}, p_sum = {}; // of exp(b), and of exp(a)
  Vector<T> excess = {}; // sum(exp(b) - exp(a))
  Vector<T> cross = {}; // sum(exp(a) * (a - b))
  // The teacher's largest z among the classes that the student forbids.
  Vector<T> forbidden = splat(-kInf<T>);

  XENT_INLINE Sums centred_on(Vector<T> student, Vector<T> teacher) const {
    using V = Vector<T>;
    V db = student - student_max, da = teacher - teacher_max;
    V cb = exp<T>(-db), ca = exp<T>(-da), p = ca * p_sum;
    return {
        student,
        teacher,
        cb * q_sum,
        p,
        cb > ca ? ca * excess + (cb - ca) * q_sum
                : cb * excess + (cb - ca) * p_sum,
        p == 0 ? V{} : ca * cross + p * (db - da),
        forbidden};
  }
};

template <typename T>
Sums<T> merge(const Sums<T>& left, const Sums<T>& right) {
  Vector<T> student = larger(left.student_max, right.student_max);
  Vector<T> teacher = larger(left.teacher_max, right.teacher_max);
  Sums<T> a = left.centred_on(student, teacher);
  Sums<T> b = right.centred_on(student, teacher);
  return {
      student,
      teacher,
      a.q_sum + b.q_sum,
      a.p_sum + b.p_sum,
      a.excess + b.excess,
      a.cross + b.cross,
      larger(a.forbidden, b.forbidden)};
}

template <typename T>
struct FirstRead : Sides<T> {
  using V = Vector<T>;
  using Partial = Sums<T>;
  using Sides<T>::Sides, Sides<T>::call, Sides<T>::labels;
  using Sides<T>::student, Sides<T>::teacher;

  void start(Range rows) {
    read_labels(call, rows, labels);
  }

  void reduce(Range rows, Range classes, int row, Partial* out) {
    this->move_to(rows, classes, row);
    this->read();
    for (int column = 0, n = student.depth; column < student.columns;
         ++column) {
      Column<T> s = student.z(column), t = teacher.z(column);
      Prefetcher prefetch_s = student.prefetcher(column);
      Prefetcher prefetch_t = teacher.prefetcher(column);
      V s_max = column_max(s, n), t_max = column_max(t, n);
      V forbidden = splat(-kInf<T>);
      auto [q, p, excess, cross] = column_sums<T, 4>(n, [&](int i) {
        prefetch_s(i);
        prefetch_t(i);
        forbidden = s[i] == -kInf<T> ? larger(t[i], forbidden) : forbidden;
        V b = s[i] - s_max, a = t[i] - t_max, q = exp<T>(b), p = exp<T>(a);
        return std::array{q, p, q - p, p == 0 ? V{} : p * (a - b)};
      });
      out[column] = {s_max, t_max, q, p, excess, cross, forbidden};
    }
  }

  void finish(Range rows, const Partial* band) {
    PerRow<T> value, student_log_sum, teacher_log_sum, student_kl;
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      const Partial& s = band[i];
      V nan = s.q_sum * s.p_sum > 0 ? V{} : splat(kNaN<T>);
      // Close normalizers are compared through their difference, which keeps
      // its digits, and is 0 for equal sides.
      V change = s.excess / s.p_sum;
      auto are_close = magnitude(change) < T(0.5);
      V log_ratio = log<T>(are_close ? 1 + change : s.q_sum / s.p_sum, change);
      teacher_log_sum[i] = log<T>(s.p_sum) + nan;
      student_log_sum[i] =
          are_close ? teacher_log_sum[i] + log_ratio : log<T>(s.q_sum) + nan;

      // It is sound if this sum cancels ten bits at most.
      V kl = s.cross / s.p_sum + log_ratio;
      auto is_sound = kl >= magnitude(log_ratio) / 1024 && kl < kInf<T>;
      kl = is_sound ? kl : splat<T>(kUnknown);
      kl = s.forbidden > -kInf<T> ? splat(kInf<T>) : kl;
      value[i] = (call.beta ? splat<T>(kUnknown) : kl) + nan;
      student_kl[i] = nan;
    }
    auto put = [&](const View& out, auto field) {
      write_per_row<T>(out, rows, [&](int i) {
        return labels[i] < kAbsent ? V{} : field(i);
      });
    };
    put(call.value, [&](int i) { return value[i]; });
    put(call.student_max, [&](int i) { return band[i].student_max; });
    put(call.student_log_sum, [&](int i) { return student_log_sum[i]; });
    put(call.student_kl, [&](int i) { return student_kl[i]; });
    put(call.teacher_max, [&](int i) { return band[i].teacher_max; });
    put(call.teacher_log_sum, [&](int i) { return teacher_log_sum[i]; });
    put(call.teacher_kl, [&](int i) { return value[i]; });
  }
};

// log(q), log(p) and log(p / q), which are finite where q or p is 0.
template <typename T>
struct Logs {
  Vector<T> q, p, ratio;
};

// Both sides, once their normalizers are known.
template <typename T>
struct Normalized : Sides<T> {
  using V = Vector<T>;
  using Sides<T>::Sides, Sides<T>::call;
  using Sides<T>::student, Sides<T>::teacher;

  PerRow<T> student_max, student_log_sum, student_kl;
  PerRow<T> teacher_max, teacher_log_sum, teacher_kl;

  void read_divergence(Range rows) {
    student_max.read(call.student_max, rows);
    student_log_sum.read(call.student_log_sum, rows);
    student_kl.read(call.student_kl, rows);
    teacher_max.read(call.teacher_max, rows);
    teacher_log_sum.read(call.teacher_log_sum, rows);
    teacher_kl.read(call.teacher_kl, rows);
  }

  // A function from a level of the column to its `Logs`.
  XENT_INLINE auto logs(int column) {
    Column<T> s = student.z(column), t = teacher.z(column);
    Prefetcher prefetch_s = student.prefetcher(column);
    Prefetcher prefetch_t = teacher.prefetcher(column);
    V s_max = student.lanes(student_max, column);
    V t_max = student.lanes(teacher_max, column);
    V s_log_sum = student.lanes(student_log_sum, column);
    V t_log_sum = student.lanes(teacher_log_sum, column);
    return [=](int i) XENT_INLINE_LAMBDA {
      prefetch_s(i);
      prefetch_t(i);
      V b = finite<T>(s[i] - s_max), a = finite<T>(t[i] - t_max);
      return Logs<T>{
          b - s_log_sum, a - t_log_sum, (a - b) + (s_log_sum - t_log_sum)};
    };
  }
};

// JS compares both sides with m = beta * p + (1 - beta) * q. It is found from
// the major side, which has the larger weight, so that nothing cancels.
template <typename T>
class Mixture {
 public:
  using V = Vector<T>;

  struct Class {
    V q, p, log_q_over_m, log_p_over_m;
  };

  explicit Mixture(double beta)
      : student_is_major_(beta <= 0.5),
        weight_(
            std::max<T>(
                std::min(beta, 1 - beta),
                std::numeric_limits<T>::min())),
        limit_(std::min<T>(std::log1p(1 / weight_), 80)) {}

  XENT_INLINE Class operator()(Logs<T> logs) const {
    V log_major = student_is_major_ ? logs.q : logs.p;
    V log_minor = student_is_major_ ? logs.p : logs.q;
    V d = student_is_major_ ? logs.ratio : -logs.ratio; // log(minor / major)
    // Past the limit, the minor side makes up most of m, and is the base.
    auto on_major = d < limit_;
    V x = on_major ? d : -d; // log(other / base)
    V weight = on_major ? splat(weight_) : splat(1 - weight_);
    V rest = on_major ? splat(1 - weight_) : splat(weight_);
    Exponential<T> e(x);
    V base = exp<T>(on_major ? log_major : log_minor), other = base * e.value();
    V of_base = -log<T>(weight * e.value() + rest, weight * e.minus_one());
    V of_other = of_base + x;

    V major = on_major ? base : other, of_major = on_major ? of_base : of_other;
    V minor = on_major ? other : base, of_minor = on_major ? of_other : of_base;
    return student_is_major_ ? Class{major, minor, of_major, of_minor}
                             : Class{minor, major, of_minor, of_major};
  }

 private:
  bool student_is_major_;
  T weight_; // of the minor side
  T limit_;
};

template <typename T>
struct Kls {
  Vector<T> student = {}, teacher = {};
};

template <typename T>
Kls<T> merge(const Kls<T>& a, const Kls<T>& b) {
  return {a.student + b.student, a.teacher + b.teacher};
}

template <typename T>
struct SecondRead : Normalized<T> {
  using V = Vector<T>;
  using Partial = Kls<T>;
  using Normalized<T>::Normalized, Normalized<T>::call, Normalized<T>::labels;

  PerRow<T> value;
  Mixture<T> mixture{call.beta.value_or(0.5)};

  // Rows whose value is known are ignored.
  void start(Range rows) {
    this->read_divergence(rows);
    value.read(call.value, rows);
    for (int i = 0; i < rows.pieces(kLanes<T>); ++i) {
      labels[i] = value[i] == kUnknown ? splat<Int<T>>(kAbsent)
                                       : splat<Int<T>>(kIgnored);
    }
  }

  void reduce(Range rows, Range classes, int row, Partial* out) {
    this->move_to(rows, classes, row);
    this->read();
    int n = this->student.depth;
    for (int column = 0; column < this->student.columns; ++column) {
      auto logs = this->logs(column);
      if (call.beta) {
        auto [student, teacher] =
            column_sums<T, 2>(n, [&](int i) XENT_INLINE_LAMBDA {
              auto [q, p, log_q_over_m, log_p_over_m] = mixture(logs(i));
              return std::array{q * log_q_over_m, p * log_p_over_m};
            });
        out[column] = {student, teacher};
        continue;
      }
      // q - p sums to 0. With it no term is negative, and the normalizers'
      // errors cancel.
      auto [teacher] = column_sums<T, 1>(n, [&](int i) XENT_INLINE_LAMBDA {
        auto [log_q, log_p, d] = logs(i);
        Exponential<T> e(-magnitude(d));
        V larger_one = exp<T>(larger(log_q, log_p));
        V term = d > 0 ? d + e.minus_one() : d * e.value() - e.minus_one();
        return std::array{larger_one * term};
      });
      out[column] = {V{}, teacher};
    }
  }

  void finish(Range rows, const Partial* band) {
    auto put = [&](const View& out, PerRow<T>& known, T student, T teacher) {
      write_per_row<T>(out, rows, [&](int i) {
        V found = student * band[i].student + teacher * band[i].teacher;
        return labels[i] < kAbsent ? known[i] : larger(V{}, found);
      });
    };
    double beta = call.beta.value_or(1);
    put(call.value, value, 1 - beta, beta);
    put(call.student_kl, this->student_kl, 1, 0);
    put(call.teacher_kl, this->teacher_kl, 0, 1);
  }
};

template <typename T>
struct Writer : Normalized<T> {
  using V = Vector<T>;
  using Normalized<T>::Normalized, Normalized<T>::call, Normalized<T>::labels;
  using Normalized<T>::student, Normalized<T>::teacher;

  PerRow<T> cotangent;
  Mixture<T> mixture{call.beta.value_or(0.5)};

  void start(Range rows) {
    read_labels(call, rows, labels);
    this->read_divergence(rows);
    cotangent.read(call.cotangent, rows);
  }

  void write(Range rows, Range classes, int row) {
    this->move_to(rows, classes, row);
    if (labels.count_read(row, rows.size())) {
      this->read();
      for (int column = 0; column < student.columns; ++column) {
        differentiate(column);
      }
    }
    if (call.gradient) {
      student.write(call.gradient, labels);
    }
    if (call.teacher_gradient) {
      teacher.write(call.teacher_gradient, labels);
    }
  }

  XENT_INLINE void differentiate(int column) {
    Column<T> s = student.z(column), t = teacher.z(column);
    auto logs = this->logs(column);
    V s_kl = student.lanes(this->student_kl, column);
    V t_kl = student.lanes(this->teacher_kl, column);
    V s_factor = student.lanes(cotangent, column), t_factor = s_factor;
    s_factor *= T(call.transform.scale * (1 - call.beta.value_or(0)));
    t_factor *= T(call.teacher_transform.scale * call.beta.value_or(1));
    int n = student.depth;
    if (call.beta) {
      for (int i = 0; i < n; ++i) {
        auto [q, p, log_q_over_m, log_p_over_m] = mixture(logs(i));
        s[i] = q * (log_q_over_m - s_kl) * s_factor;
        t[i] = p * (log_p_over_m - t_kl) * t_factor;
      }
      return;
    }
    t_factor = t_kl == kInf<T> ? splat(kNaN<T>) : t_factor;
    bool of_teacher = bool(call.teacher_gradient);
    for (int i = 0; i < n; ++i) {
      auto [log_q, log_p, log_ratio] = logs(i);
      V p = exp<T>(log_p);
      s[i] = (exp<T>(log_q) - p) * s_factor;
      if (of_teacher) {
        t[i] = p * finite<T>(log_ratio - t_kl) * t_factor;
      }
    }
  }
};

template <typename T>
void reduce(const Call& call) {
  Plan plan(call, sizeof(T));
  reduce_rows<T, FirstRead<T>>(call, plan);
  const T* values = static_cast<const T*>(call.value.data);
  if (std::count(values, values + call.rows, kUnknown)) {
    reduce_rows<T, SecondRead<T>>(call, plan);
  }
}

template <typename T>
void write(const Call& call) {
  write_tiles<Writer<T>>(call, Plan(call, sizeof(T)));
}

} // namespace

void divergence(const Call& call) {
  call.is_double() ? reduce<double>(call) : reduce<float>(call);
}

void divergence_gradient(const Call& call) {
  call.is_double() ? write<double>(call) : write<float>(call);
}

} // namespace xent
