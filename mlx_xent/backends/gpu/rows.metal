// The kernel that reads rows, for their STATISTICS, their GRADIENT or both.
// launch.py declares its arguments. The logits have their class axis last.

threadgroup float scratch[7 * xent::SIMD_SIZE];
#include "task.metal"

// A task is a part of a row. Neighbouring tasks take neighbouring rows, which
// coalesces the reads of a strided class axis.
if (task >= n_rows * n_parts) {
  return;
}
if (!STATISTICS) { // the rows that were read last may still be cached
  task = n_rows * n_parts - 1 - task;
}
uint part_index = n_parts == 1 ? 0 : task / n_rows;
uint index = task - part_index * n_rows;

#include "locate.metal"

xent::Row<T, P> row = {};
row.side = {
    logits + ROW_OFFSET(logits_strides),
    logits_strides[NDIM],
    scale,
    softcap};
row.size = size;
row.label = label;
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

uint begin = part_index * span;
xent::Part part = xent::make_part(row, begin, span, threads.lid);

#if STATISTICS
xent::Statistics stats = xent::statistics(row, part, scratch, threads);
if (part.lane == 0) {
  xent::store_statistics(found + task, size_t(n_parts) * n_rows, stats);
#if ARGMAX
  argmax[task] = stats.argmax;
#endif
}
#else
xent::Statistics stats =
    xent::load_statistics(known + index, known_parts, n_rows);
#endif

#if GRADIENT
#if FORMULA
float factor = cotangent[ROW_OFFSET(cotangent_strides)];
#if MEAN
factor = count[0] == 0.0f ? 0.0f : factor / count[0];
#endif
coefficients.nll *= factor;
coefficients.spread *= factor;
coefficients.lse_squared *= factor;
#else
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
#if LSE
coefficients.lse = lse[ROW_OFFSET(lse_strides)];
#endif
#if ENTROPY_TERM
coefficients.entropy = entropy[ROW_OFFSET(entropy_strides)];
#endif
#endif

// The gradient is contiguous, with `inner` elements after the class axis.
uint inner = LANES > 1 ? 1 : inner_size;
size_t offset = size_t(index / inner) * size * inner + index % inner;
xent::Slope slope = xent::make_slope(stats, coefficients, xent::q_unit(row));
xent::gradient(row, part, slope, grad + offset, inner);
#endif
