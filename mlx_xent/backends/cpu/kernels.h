// The CPU kernels, free of MLX and Python. The structs mirror ../interface.py.

#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace xent {

constexpr int32_t kAbsent = -1;
constexpr int32_t kIgnored = -2;
constexpr int32_t kInvalid = -3;

enum class Type { float16, bfloat16, float32, float64 };

inline int size_of(Type type) {
  return type == Type::float64 ? 8 : type == Type::float32 ? 4 : 2;
}

struct Dim {
  int64_t size;
  int64_t stride;
};

// An array seen as rows by classes. Without data, it is a missing argument.
struct View {
  void* data = nullptr;
  Type type = Type::float32; // but labels are int32
  int64_t class_stride = 0;
  // Outermost first. By default every row is the same one.
  std::vector<Dim> row_dims = {{std::numeric_limits<int64_t>::max(), 0}};

  explicit operator bool() const {
    return data != nullptr;
  }
};

struct Rows {
  int64_t count;
  int64_t classes;
  double scale;
  std::optional<double> softcap;
  View logits, labels, mix, probabilities, class_weights;
};

struct Statistics {
  View max, log_sum, score, gap, mass;
};

struct Terms {
  View nll, spread, lse_squared;
};

// `out` is contiguous and has the accumulator's type.
void statistics(const Rows& rows, const Statistics& out, int threads);

void gradient(
    const Rows& rows,
    const Statistics& statistics,
    const Terms& coefficients,
    const View& out,
    int threads);

} // namespace xent
