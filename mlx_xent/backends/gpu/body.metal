// The body of every kernel. MLX writes the signature from the inputs and
// outputs that launch.py names. The logits have their class axis last.

threadgroup float scratch[4 * xent::SIMD_SIZE];
xent::Place place = {
    thread_index_in_simdgroup,
    simdgroup_index_in_threadgroup,
    THREADS / xent::SIMD_SIZE};

// LANES threads take one task: a part of a row. Neighbouring tasks take
// neighbouring rows, which coalesces the reads of a strided class axis.
uint n_rows = sizes[0];
uint n_parts = sizes[1];
uint steps = sizes[2];
uint lid = place.simd_id * xent::SIMD_SIZE + place.lane;
uint group = threadgroup_position_in_grid.y * threadgroups_per_grid.x +
    threadgroup_position_in_grid.x;
uint task = group * (THREADS / LANES) + lid / LANES;
if (task >= n_rows * n_parts) {
  return;
}
uint index = task % n_rows;
xent::Part part = {
    task / n_rows * steps * LANES * xent::N_READS, steps, lid % LANES};

#define ROW_OFFSET(strides) xent::row_offset<NDIM>(index, logits_shape, strides)

xent::Row<T, P> row = {};
row.logits = logits + ROW_OFFSET(logits_strides);
row.logits_stride = logits_strides[NDIM];
row.size = sizes[3];
row.label = labels[ROW_OFFSET(labels_strides)];
row.scale = scalars[0];
row.softcap = scalars[1];
#if SPREAD
row.keep = mix[0];
row.uniform_share = mix[mix_strides[0]];
#endif
#if PROBABILITIES
row.probabilities = probabilities + ROW_OFFSET(probabilities_strides);
row.probabilities_stride = probabilities_strides[NDIM];
#endif
#if WEIGHTED
row.class_weights = class_weights;
row.class_weights_stride = class_weights_strides[0];
#endif

#if STATISTICS
xent::Statistics stats = xent::statistics(row, part, scratch, place);
if (part.lane == 0) {
  row_max[task] = stats.maxval;
  row_log_sum[task] = stats.log_sum;
  row_score[task] = stats.score;
#if SPREAD
  row_gap[task] = stats.gap;
  row_mass[task] = stats.mass;
#endif
}
#else
(void)scratch;
xent::Statistics stats = {};
stats.maxval = given_max[ROW_OFFSET(given_max_strides)];
stats.log_sum = given_log_sum[ROW_OFFSET(given_log_sum_strides)];
stats.score = given_score[ROW_OFFSET(given_score_strides)];
#if SPREAD
stats.mass = given_mass[ROW_OFFSET(given_mass_strides)];
#endif
#endif

#if GRADIENT
xent::Coefficients coefficients = {};
#if NLL
coefficients.nll = nll[ROW_OFFSET(nll_strides)];
#endif
#if SPREAD
coefficients.spread = spread[ROW_OFFSET(spread_strides)];
#endif
#if LSE_SQUARED
coefficients.lse_squared = lse_squared[ROW_OFFSET(lse_squared_strides)];
#endif
// The gradient is contiguous, with `inner` elements after the class axis.
uint inner = sizes[4];
size_t offset = size_t(index / inner) * row.size * inner + index % inner;
xent::gradient<STATISTICS>(
    row, part, stats, coefficients, grad + offset, inner);
#endif
