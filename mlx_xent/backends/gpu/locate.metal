// Given a row's `index`: its `label`, and with FORMULA its share of the mean's
// denominator, the `formula` and the `coefficients` of its loss.

#define ROW_OFFSET(strides) xent::row_offset<NDIM>(index, labels_shape, strides)

#if RAW_TARGETS
xent::Ignored ignored = {
    has_ignore_index != 0,
    ulong(ignore_index_high) << 32 | ulong(ignore_index_low),
    ignore_invalid != 0};
int label = xent::label_of(labels[ROW_OFFSET(labels_strides)], size, ignored);
#else
int label = labels[ROW_OFFSET(labels_strides)];
#endif

#if FORMULA
float share = label >= 0 || label == xent::ABSENT ? 1.0f : 0.0f;
float weight = share;
#if ROW_WEIGHTS
weight = share == 0.0f ? 0.0f : float(weights[ROW_OFFSET(weights_strides)]);
#endif
#if WEIGHTED
if (label >= 0) {
  share = class_weights[label * class_weights_strides[0]];
}
#endif
xent::Formula<float> formula = {
    !PROBABILITIES,
    bool(SPREAD),
    nll_factor,
    z_loss};
xent::Coefficients coefficients =
    xent::coefficients_of<xent::Coefficients>(formula, weight, share);
#endif
