// KL, or with JS the Jensen-Shannon divergence, of two rows read together.
// interface.py defines the quantities: p is the teacher's softmax, and q the
// student's. Each pass is a `visit` that `walk` calls on the z of both.

namespace xent {

static constant constexpr float SERIES_LIMIT = 0.125f;

// Both are exact to float32 for |x| up to SERIES_LIMIT.
inline float expm1_series(float x) {
  float tail = 1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120));
  return x * (1.0f + x * (0.5f + x * tail));
}

inline float log1p_series(float x) {
  float tail = 0.25f - x * (0.2f - x * (1.0f / 6 - x * (1.0f / 7)));
  return x * (1.0f - x * (0.5f - x * (1.0f / 3 - x * tail)));
}

///////////////////////////////////////////////////////////////////////////////
// The first pass: both normalizers, and all that KL needs
///////////////////////////////////////////////////////////////////////////////

// With a and b the teacher's and the student's z, each less its maximum.
struct PairSums {
  Normalizer q;
  Normalizer p;
  float difference; // q.sum - p.sum, with the digits that those two lose
  float log_ratios; // sum(exp(a) * (a - b))
  float largest_log_ratio; // infinite if the student alone forbids a class
};

inline PairSums rebase(PairSums s, float q_max, float p_max) {
  float q_rise = q_max - s.q.maxval;
  float p_rise = p_max - s.p.maxval;
  float q_factor = fast::exp(-q_rise);
  float p_factor = fast::exp(-p_rise);
  s.difference = min(q_factor, p_factor) * s.difference +
      (q_factor - p_factor) * (q_factor > p_factor ? s.q.sum : s.p.sum);
  s.q = {q_max, q_factor * s.q.sum};
  s.p = {p_max, p_factor * s.p.sum};
  s.log_ratios = s.p.sum == 0.0f
      ? 0.0f
      : p_factor * s.log_ratios + s.p.sum * (q_rise - p_rise);
  return s;
}

template <int N>
inline void visit(
    thread PairSums& s,
    uint,
    const thread float* student,
    const thread float* teacher) {
  s = rebase(s, max_of<N>(s.q.maxval, student), max_of<N>(s.p.maxval, teacher));
  // Summed apart first, since a long running sum drifts.
  float q_sum = 0.0f, p_sum = 0.0f, difference = 0.0f, log_ratios = 0.0f;
  for (int i = 0; i < N; i++) {
    float b = student[i] - s.q.maxval;
    float a = teacher[i] - s.p.maxval;
    float q = fast::exp(b);
    float p = fast::exp(a);
    // Where the teacher is -inf this is finite: the precise max drops a NaN.
    float log_ratio = precise::max(a - b, -FLT_MAX);
    q_sum += q;
    p_sum += p;
    difference += q - p;
    log_ratios += p * log_ratio;
    s.largest_log_ratio = max(s.largest_log_ratio, log_ratio);
  }
  s.q.sum += q_sum;
  s.p.sum += p_sum;
  s.difference += difference;
  s.log_ratios += log_ratios;
}

///////////////////////////////////////////////////////////////////////////////
// The second pass, for JS: each side's KL to the mixture m
///////////////////////////////////////////////////////////////////////////////

// What is known of one side of a row.
struct Distribution {
  float maxval;
  float log_sum;
  float kl;
  float weight; // in m
};

struct Divergence {
  Distribution q;
  Distribution p;
};

// One class's probabilities, and log(q / m) and log(p / m).
struct Class {
  float q;
  float p;
  float q_log_ratio;
  float p_log_ratio;
};

inline Class compare(Divergence d, float student, float teacher) {
  float log_q = (student - d.q.maxval) - d.q.log_sum;
  float log_p = (teacher - d.p.maxval) - d.p.log_sum;
  float log_ratio = max(log_p, -FLT_MAX) - max(log_q, -FLT_MAX);
  Class c = {fast::exp(log_q), fast::exp(log_p), 0.0f, log_ratio};
  if (JS) {
    // m over the larger of p and q is 1 + change.
    bool p_larger = log_ratio > 0.0f;
    float of_smaller = p_larger ? d.q.weight : d.p.weight;
    float of_larger = p_larger ? d.p.weight : d.q.weight;
    float x = -abs(log_ratio);
    float ratio = fast::exp(x);
    float series = expm1_series(x);
    float difference = x > -SERIES_LIMIT ? series : ratio - 1.0f;
    float change = of_smaller * difference;
    // The fast log's absolute error matters only near 1.
    float far = fast::log(of_larger + of_smaller * ratio);
    float near = log1p_series(change);
    float log_m = change > -SERIES_LIMIT ? near : far;
    // If the smaller is nearly all of m, x and log_m cancel. Then m over the
    // smaller is 1 + rise, which keeps those digits.
    float rise = -of_larger * difference / ratio;
    float smaller = rise < SERIES_LIMIT ? -log1p_series(rise) : x - log_m;
    c.q_log_ratio = p_larger ? smaller : -log_m;
    c.p_log_ratio = p_larger ? -log_m : smaller;
  }
  return c;
}

template <int N>
inline void visit(
    thread Divergence& d,
    uint,
    const thread float* student,
    const thread float* teacher) {
  float q_kl = 0.0f, p_kl = 0.0f;
  for (int i = 0; i < N; i++) {
    Class c = compare(d, student[i], teacher[i]);
    q_kl += c.q * c.q_log_ratio;
    p_kl += c.p * c.p_log_ratio;
  }
  d.q.kl += q_kl;
  d.p.kl += p_kl;
}

///////////////////////////////////////////////////////////////////////////////
// The last pass: the gradients
///////////////////////////////////////////////////////////////////////////////

template <typename Student, typename Teacher>
struct Gradients {
  Student student;
  Teacher teacher;
  Divergence d;
  float cotangent;
  device typename Student::Type* student_grad;
  device typename Teacher::Type* teacher_grad;
};

template <int N, typename Student, typename Teacher>
inline void visit(
    thread Gradients<Student, Teacher>& g,
    uint first,
    const thread float* student,
    const thread float* teacher) {
  float q_factor = JS ? g.cotangent * g.d.q.weight : g.cotangent;
  float p_factor = JS ? g.cotangent * g.d.p.weight : g.cotangent;
  float p_kl = g.d.p.kl == INFINITY ? NAN : g.d.p.kl;
  float student_grad[N];
  float teacher_grad[N];
  for (int i = 0; i < N; i++) {
    Class c = compare(g.d, student[i], teacher[i]);
    float d_student = JS ? c.q * (c.q_log_ratio - g.d.q.kl) : c.q - c.p;
    float d_teacher = c.p * (c.p_log_ratio - p_kl);
    student_grad[i] = to_logit(g.student, student[i], q_factor * d_student);
    teacher_grad[i] = to_logit(g.teacher, teacher[i], p_factor * d_teacher);
  }
  if (STUDENT_GRADIENT) {
    write<N>(g.student_grad, 1, first, student_grad);
  }
  if (TEACHER_GRADIENT) {
    write<N>(g.teacher_grad, 1, first, teacher_grad);
  }
}

///////////////////////////////////////////////////////////////////////////////
// Rows
///////////////////////////////////////////////////////////////////////////////

// The body is aligned for the narrower dtype. That suits the wider one too,
// unless the sides were sliced differently.
template <typename Student, typename Teacher>
inline Part make_part(Student student, Teacher teacher, uint size, uint lane) {
  bool by_student = sizeof(*student.logits) <= sizeof(*teacher.logits);
  uint lead =
      by_student ? misalignment(student.logits) : misalignment(teacher.logits);
  bool contiguous = student.stride == 1 && teacher.stride == 1;
  return make_part(0, size, lane, lead, contiguous);
}

// A pass that turns round starts with what is still in the cache.
template <bool BACKWARDS, typename Pass, typename Student, typename Teacher>
inline void
walk(thread Pass& pass, Student student, Teacher teacher, Part part) {
  constexpr uint SPACING = LANES * N_READS;
  uint body = part.body_end - part.body_begin;
  uint i = part.lane * N_READS;
  float s[2 * N_READS];
  float t[2 * N_READS];
  if (LANES > SIMD_SIZE &&
      misalignment(student.logits + part.body_begin) == 0 &&
      misalignment(teacher.logits + part.body_begin) == 0) {
    // Four reads under way hide the latency of long rows.
    for (; i + SPACING < body; i += 2 * SPACING) {
      uint first =
          BACKWARDS ? part.body_end - N_READS - i : part.body_begin + i;
      uint second = BACKWARDS ? first - SPACING : first + SPACING;
      read_z<N_READS, true>(student, first, s);
      read_z<N_READS, true>(teacher, first, t);
      read_z<N_READS, true>(student, second, s + N_READS);
      read_z<N_READS, true>(teacher, second, t + N_READS);
      visit<N_READS>(pass, first, s, t);
      visit<N_READS>(pass, second, s + N_READS, t + N_READS);
    }
  }
  for (; i < body; i += SPACING) {
    uint first = BACKWARDS ? part.body_end - N_READS - i : part.body_begin + i;
    read_z<N_READS, false>(student, first, s);
    read_z<N_READS, false>(teacher, first, t);
    visit<N_READS>(pass, first, s, t);
  }
  for (i = part.lane; i < n_singles(part); i += LANES) {
    read_z<1, false>(student, single(part, i), s);
    read_z<1, false>(teacher, single(part, i), t);
    visit<1>(pass, single(part, i), s, t);
  }
}

// Fills in all of `d` but the weights. Needs 7 * SIMD_SIZE floats of scratch.
template <typename Student, typename Teacher>
inline Divergence divergence(
    Divergence d,
    Student student,
    Teacher teacher,
    Part part,
    threadgroup float* scratch,
    RowThreads threads) {
  PairSums s = {empty_normalizer(), empty_normalizer(), 0.0f, 0.0f, 0.0f};
  walk<false>(s, student, teacher, part);
  d.q.maxval = row_reduce<MaxOp>(s.q.maxval, scratch, threads);
  d.p.maxval = row_reduce<MaxOp>(s.p.maxval, scratch + SIMD_SIZE, threads);
  s = rebase(s, d.q.maxval, d.p.maxval);
  float q_sum = row_reduce<SumOp>(s.q.sum, scratch + 2 * SIMD_SIZE, threads);
  float p_sum = row_reduce<SumOp>(s.p.sum, scratch + 3 * SIMD_SIZE, threads);
  float change =
      row_reduce<SumOp>(s.difference, scratch + 4 * SIMD_SIZE, threads) / p_sum;
  float log_q_over_p = abs(change) < SERIES_LIMIT ? log1p_series(change)
                                                  : precise::log(q_sum / p_sum);
  bool has_softmax = q_sum * p_sum > 0.0f;
  d.p.log_sum = has_softmax ? precise::log(p_sum) : NAN;
  // Equal sides get the very same normalizer, however each sum was compiled.
  d.q.log_sum =
      change == 0.0f || !has_softmax ? d.p.log_sum : precise::log(q_sum);

  d.q.kl = d.p.kl = 0.0f;
  if (JS) {
    walk<true>(d, student, teacher, part);
    d.q.kl = row_reduce<SumOp>(d.q.kl, scratch + 5 * SIMD_SIZE, threads);
    d.p.kl = row_reduce<SumOp>(d.p.kl, scratch + 6 * SIMD_SIZE, threads);
  } else {
    float own = s.largest_log_ratio == INFINITY ? INFINITY : s.log_ratios;
    float log_ratios = row_reduce<SumOp>(own, scratch + 5 * SIMD_SIZE, threads);
    d.p.kl = has_softmax ? log_ratios / p_sum + log_q_over_p : NAN;
  }
  return d;
}

inline float value_of(Divergence d) {
  float value = JS ? d.q.weight * d.q.kl + d.p.weight * d.p.kl : d.p.kl;
  return value < 0.0f ? 0.0f : value;
}

} // namespace xent
