// The kernel that reads two rows, for their divergence with STATISTICS, for the
// gradient of either side, or for both. launch.py declares its arguments.

threadgroup float scratch[7 * xent::SIMD_SIZE];
#include "task.metal"
if (task >= n_rows) {
  return;
}
// The rows that were read last may still be cached.
uint index = STATISTICS ? task : n_rows - 1 - task;
#define AT_ROW(x, strides) \
  x[xent::row_offset<NDIM>(index, student_shape, strides)]

using Student = xent::Side<S, STUDENT_SCALED, STUDENT_CAPPED>;
using Teacher = xent::Side<U, TEACHER_SCALED, TEACHER_CAPPED>;
Student student_row = {
    &AT_ROW(student, student_strides),
    student_strides[NDIM],
    student_scale,
    student_softcap};
Teacher teacher_row = {
    &AT_ROW(teacher, teacher_strides),
    teacher_strides[NDIM],
    teacher_scale,
    teacher_softcap};
xent::Part part = xent::make_part(student_row, teacher_row, size, threads.lid);

bool counts = true;
#if MASKED
counts = AT_ROW(mask, mask_strides);
#endif

xent::Divergence d = {};
d.q.weight = student_weight;
d.p.weight = teacher_weight;
#if STATISTICS
if (counts) {
  d = xent::divergence(d, student_row, teacher_row, part, scratch, threads);
}
if (part.lane == 0) {
  value[index] = xent::value_of(d);
  student_max[index] = d.q.maxval;
  student_log_sum[index] = d.q.log_sum;
  student_kl[index] = d.q.kl;
  teacher_max[index] = d.p.maxval;
  teacher_log_sum[index] = d.p.log_sum;
  teacher_kl[index] = d.p.kl;
}
#else
d.q.maxval = AT_ROW(student_max, student_max_strides);
d.q.log_sum = AT_ROW(student_log_sum, student_log_sum_strides);
d.q.kl = AT_ROW(student_kl, student_kl_strides);
d.p.maxval = AT_ROW(teacher_max, teacher_max_strides);
d.p.log_sum = AT_ROW(teacher_log_sum, teacher_log_sum_strides);
d.p.kl = AT_ROW(teacher_kl, teacher_kl_strides);
#endif

#if STUDENT_GRADIENT || TEACHER_GRADIENT
xent::Gradients<Student, Teacher> gradients = {
    student_row,
    teacher_row,
    d,
    AT_ROW(cotangent, cotangent_strides)};
#if STUDENT_GRADIENT
gradients.student_grad = student_grad + size_t(index) * size;
if (!counts) {
  xent::fill(gradients.student_grad, 1, part, 0.0f);
}
#endif
#if TEACHER_GRADIENT
gradients.teacher_grad = teacher_grad + size_t(index) * size;
if (!counts) {
  xent::fill(gradients.teacher_grad, 1, part, 0.0f);
}
#endif
if (counts) {
  // JS has turned round once already.
  xent::walk<!(JS && STATISTICS)>(gradients, student_row, teacher_row, part);
}
#endif
