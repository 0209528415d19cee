// A band is the rows that a task handles together. These are their numbers.

#pragma once

#include "copy.h"
#include "simd.h"

namespace xent {

// The most rows in a band, and the vectors that have a lane for each.
template <typename T>
constexpr int kBand = 1024 / sizeof(T);
constexpr int kColumns = kBand<float> / kLanes<float>;

template <typename T>
struct PerRow {
  Vector<T> columns[kColumns] = {};

  Vector<T>& operator[](int column) {
    return columns[column];
  }

  T* data() {
    return reinterpret_cast<T*>(columns);
  }

  const T* data() const {
    return reinterpret_cast<const T*>(columns);
  }

  // A missing array stays 0.
  void read(const View& view, Range rows) {
    if (view) {
      read_block(view, {rows}, data());
    }
  }
};

// Stores `value(column)` for each column of the band, unless `out` is missing.
template <typename T, typename F>
XENT_INLINE void write_per_row(const View& out, Range rows, F value) {
  if (out) {
    Vector<T> columns[kColumns];
    for (int i = 0, n = rows.pieces(kLanes<T>); i < n; ++i) {
      columns[i] = value(i);
    }
    write_block(out, {rows}, reinterpret_cast<const T*>(columns));
  }
}

template <typename T>
struct Labels : PerRow<Int<T>> {
  // How many of `count` rows from `first` on are read.
  int count_read(int first, int count) const {
    const Int<T>* labels = this->data() + first;
    return std::count_if(
        labels, labels + count, [](Int<T> label) { return label >= kAbsent; });
  }
};

} // namespace xent
