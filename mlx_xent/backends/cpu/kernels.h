// The CPU kernels, free of MLX and Python. Names are those of ../interface.py.

#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

namespace xent {

constexpr int32_t kAbsent = -1;
constexpr int32_t kIgnored = -2;
constexpr int32_t kInvalid = -3;
constexpr int32_t kNoClass = std::numeric_limits<int32_t>::max();

enum class Type { float16, bfloat16, float32, float64, int32, int64 };

struct Dim {
  int64_t size;
  int64_t stride;
};

// An array seen as rows by classes. Without data, it is a missing argument.
struct View {
  void* data = nullptr;
  Type type = Type::float32;
  int item_size = 4;
  int64_t class_stride = 0;
  // Outermost first. By default every row is the same one.
  std::vector<Dim> row_dims = {{std::numeric_limits<int64_t>::max(), 0}};

  explicit operator bool() const {
    return data != nullptr;
  }
};

struct Transform {
  double scale = 1;
  std::optional<double> softcap;
};

struct Settings {
  int axis;
  int threads;
  Transform transform, teacher_transform;
  std::optional<double> beta;

  // Formula. With one, the labels are raw targets unless there are
  // probabilities.
  bool has_formula;
  std::optional<uint64_t> ignore_index; // as its two's complement, if negative
  bool ignore_invalid;
  double nll_factor, z_loss;
};

// All that a kernel reads and writes. It leaves out the outputs that are
// missing, and takes a missing number per row as 0.
struct Call : Settings {
  int64_t rows, classes;

  // Rows, or with a teacher a Pair, in which the labels stand for the mask.
  View logits, teacher, labels, mix, probabilities, class_weights;
  // Statistics.
  View max, log_sum, score, qz_sum, q_sum, pz_sum, argmax;
  // The coefficients of the Terms.
  View nll, spread, lse_squared, lse, entropy;
  // With a formula: a loss per row, or their total. With a count, it is the
  // mean.
  View weights, loss, total, count;
  // Divergence.
  View value, student_max, student_log_sum, student_kl;
  View teacher_max, teacher_log_sum, teacher_kl;

  View cotangent, gradient, teacher_gradient;

  bool is_double() const {
    return logits.type == Type::float64 || teacher.type == Type::float64;
  }
};

void statistics(const Call& call);
void gradient(const Call& call);
void divergence(const Call& call);
void divergence_gradient(const Call& call);

} // namespace xent
