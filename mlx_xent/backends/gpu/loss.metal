// The kernel that turns statistics into losses, a thread for each row. With
// REDUCE it leaves one sum per threadgroup, and can be run again on those.

threadgroup float scratch[2 * xent::SIMD_SIZE];
#include "task.metal"

float total = 0.0f;
float total_share = 0.0f;
for (size_t next = task; next < n_rows;
     next += threadgroups_per_grid.x * THREADS) {
  uint index = uint(next);
#if FORMULA
#include "locate.metal"
  xent::Statistics s =
      xent::load_statistics(known + index, known_parts, n_rows);
  float value = xent::row_loss<float>(formula, s, coefficients);
#else
  float value = partial_loss[index];
  float share = partial_count[index];
#endif
  total += value;
  total_share += share;
  if (!REDUCE) {
    loss[index] = value;
  }
}

#if REDUCE
threads = {lid, THREADS};
total = xent::row_reduce<xent::SumOp>(total, scratch, threads);
total_share = xent::row_reduce<xent::SumOp>(
    total_share,
    scratch + xent::SIMD_SIZE,
    threads);
if (lid == 0) {
  if (MEAN) {
    total = xent::mean_of(total, total_share);
  }
  loss[group] = total;
  summed_count[group] = total_share;
}
#endif
