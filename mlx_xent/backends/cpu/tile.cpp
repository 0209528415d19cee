#include "tile.h"

namespace xent {
namespace {

template <typename T>
T* numbers(std::vector<Vector<T>>& buffer) {
  return reinterpret_cast<T*>(buffer.data());
}

} // namespace

template <typename T>
Tile<T>::Tile(
    const Call& call,
    const Plan& plan,
    const View& logits,
    Transform transform)
    : call_(call),
      logits_(logits),
      transform_(transform),
      by_row_(plan.by_row),
      // An odd step keeps a column out of a single cache set.
      step_(by_row_ ? plan.tile_rows / kLanes<T> | 1 : 1) {
  // By row, there is room for whole squares of vectors.
  int squares = Range{0, plan.tile_classes}.pieces(kLanes<T>);
  size_t size = by_row_ ? squares * kLanes<T> * step_ : squares;
  z_.resize(size);
  slope_.resize(transform.softcap ? size : 0);
  q_.resize(call.mix ? size : 0);
  class_weights_.resize(call.mix && call.class_weights ? size : 0);
  staged_.resize(by_row_ ? size : 0);
  if (call.mix) {
    read_block(call.mix, {{0, 1}, {0, 2}}, mix_);
  }
}

template <typename T>
template <typename F>
XENT_INLINE void Tile<T>::for_each_vector(F f) {
  for (int column = 0, n = columns, m = depth; column < n; ++column) {
    for (int level = 0, step = step_; level < m; ++level) {
      f(column + level * step);
    }
  }
}

template <typename T>
bool Tile<T>::is_transposed(const View& view) const {
  return by_row_ && view.class_stride == 1 && view.row_dims.back().stride > 1;
}

template <typename T>
void Tile<T>::read(const View& view, std::vector<V>& buffer) {
  T* to = numbers<T>(buffer);
  int pitch = by_row_ ? step_ * kLanes<T> : 1;
  if (!is_transposed(view)) {
    return read_block(view, block_, to, {1, pitch});
  }
  T* staged = numbers<T>(staged_);
  read_block(view, block_, staged, {depth, 1});
  for (int i = 0; i < depth; i += kLanes<T>) {
    for (int row = 0; row < block_.rows.size(); row += kLanes<T>) {
      transpose(staged + row * depth + i, depth, to + i * pitch + row, pitch);
    }
  }
}

// Not inlined, so that z is rounded once and for all. Fused into
// `scale * x - max`, the product would leave a remainder at the maximum.
template <typename T>
__attribute__((noinline)) void Tile<T>::read() {
  read(logits_, z_);
  look_ahead();
  V *z = z_.data(), *slope = slope_.data();
  if (transform_.softcap) {
    T cap = *transform_.softcap;
    T factor = transform_.scale / *transform_.softcap;
    for_each_vector([&](int i) {
      Tanh<T> tanh(z[i] * factor);
      z[i] = tanh.value * cap;
      slope[i] = tanh.slope;
    });
  } else if (T scale = transform_.scale; scale != 1) {
    for_each_vector([&](int i) { z[i] *= scale; });
  }
  if (call_.mix) {
    read_weights();
  }
  if (!by_row_ && block_.classes.size() % kLanes<T> != 0) {
    int last = depth - 1;
    auto is_past =
        lane_numbers<Int<T>>() >= Int<T>(block_.classes.size() % kLanes<T>);
    z[last] = is_past ? splat(-kInf<T>) : z[last];
    if (call_.mix) {
      q_[last] = is_past ? V{} : q_[last];
    }
  }
}

template <typename T>
void Tile<T>::read_weights() {
  V keep = splat(mix_[0]), uniform = splat(mix_[1]);
  V *q = q_.data(), *class_weights = class_weights_.data();
  bool weighted = bool(call_.class_weights), soft = bool(call_.probabilities);
  if (weighted) {
    read(call_.class_weights, class_weights_);
  }
  if (soft) {
    read(call_.probabilities, q_);
  }
  for_each_vector([&](int i) {
    V mixed = soft ? keep * q[i] + uniform : uniform;
    q[i] = weighted ? mixed * class_weights[i] : mixed;
  });
}

template <typename T>
void Tile<T>::write(const View& out, const Labels<T>& labels) {
  if (transform_.softcap) {
    V *z = z_.data(), *slope = slope_.data();
    for_each_vector([&](int i) { z[i] *= slope[i]; });
  }
  if (labels.count_read(row_, block_.rows.size()) < block_.rows.size()) {
    for (int column = 0; column < columns; ++column) {
      Index label = lanes(labels, column);
      V filling = label == kIgnored ? V{} : splat(kNaN<T>);
      Column<T> values = z(column);
      for (int level = 0, n = depth; level < n; ++level) {
        values[level] = label < kAbsent ? filling : values[level];
      }
    }
  }
  T* from = numbers<T>(z_);
  int pitch = by_row_ ? step_ * kLanes<T> : 1;
  if (!is_transposed(out)) {
    return write_block(out, block_, from, {1, pitch});
  }
  // A row's last vector runs into the next row, so those are stored first.
  T* staged = numbers<T>(staged_);
  for (int i = (depth - 1) / kLanes<T> * kLanes<T>; i >= 0; i -= kLanes<T>) {
    for (int row = 0; row < block_.rows.size(); row += kLanes<T>) {
      transpose(from + i * pitch + row, pitch, staged + row * depth + i, depth);
    }
  }
  write_block(out, block_, staged, {depth, 1});
}

template <typename T>
void Tile<T>::look_ahead() {
  int64_t size = logits_.item_size;
  int64_t class_bytes = logits_.class_stride * size;
  int64_t column_bytes = logits_.row_dims.back().stride * kLanes<T> * size;
  int64_t offset = run_from(logits_, block_.rows.begin).offset * size;
  if (!by_row_) {
    offset += (block_.classes.end + depth * kLanes<T>)*class_bytes;
  } else if (block_.classes.end < call_.classes) {
    offset += block_.classes.end * class_bytes;
  } else {
    offset += columns * column_bytes;
  }
  bool is_run = !by_row_ || is_transposed(logits_);
  ahead_ = {
      reinterpret_cast<uintptr_t>(logits_.data) + offset,
      is_run ? class_bytes * kLanes<T> : class_bytes};
  ahead_per_column_ = column_bytes;
}

template class Tile<float>;
template class Tile<double>;

} // namespace xent
