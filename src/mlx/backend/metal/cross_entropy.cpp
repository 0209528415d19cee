#include <algorithm>
#include <limits>

#include "mlx/backend/gpu/copy.h"
#include "mlx/backend/metal/device.h"
#include "mlx/backend/metal/kernels.h"
#include "mlx/backend/metal/utils.h"
#include "mlx/fast_primitives.h"
#include "mlx/utils.h"

namespace mlx::core::fast {

namespace {

constexpr size_t SIMD_SIZE = 32;

// The most threads for one row, and the size of a threadgroup that short rows
// share.
constexpr size_t MAX_GROUP_SIZE = 512;
constexpr size_t SHARED_GROUP_SIZE = 128;

// A thread's part of a block: BLOCK_READS vectors of 16 bytes.
constexpr size_t BYTES_PER_THREAD = 64;

// A grid dimension holds fewer than 2^32 threads.
constexpr size_t MAX_ROWS_PER_DISPATCH = 1 << 22;

array ensure_row_contiguous(const array& x, const Stream& s) {
  if (x.flags().row_contiguous) {
    return x;
  }
  array x_copy = contiguous_copy_gpu(x, s);
  metal::get_command_encoder(s).add_temporary(x_copy);
  return x_copy;
}

// Runs a kernel on each row of the logits, which are the first input.
void dispatch_rows(
    const std::string& name,
    const std::vector<array>& inputs,
    array& out,
    const Stream& s) {
  const array& logits = inputs[0];
  int axis_size = logits.shape(-1);
  size_t n_rows = logits.size() / axis_size;

  auto kernel = get_cross_entropy_kernel(
      metal::device(s.device), name + "_" + type_to_name(logits), logits);
  size_t limit =
      std::min<size_t>(MAX_GROUP_SIZE, kernel->maxTotalThreadsPerThreadgroup());
  limit -= limit % SIMD_SIZE;

  // The kernels have no parameter for the threads of a row, so threads_per_row
  // in cross_entropy.h repeats this rule. The two have to match.
  size_t row_threads = ceildiv(axis_size * logits.itemsize(), BYTES_PER_THREAD);
  size_t rows_per_group = 1;
  if (row_threads <= SIMD_SIZE) {
    row_threads = next_power_of_2(row_threads);
    rows_per_group = std::min(SHARED_GROUP_SIZE, limit) / row_threads;
  } else {
    row_threads = std::min(ceildiv(row_threads, SIMD_SIZE) * SIMD_SIZE, limit);
  }

  auto& compute_encoder = metal::get_command_encoder(s);
  compute_encoder.set_compute_pipeline_state(kernel);
  for (size_t row = 0; row < n_rows;) {
    // The kernels do not know the number of rows, so those that do not fill a
    // threadgroup get a smaller one, in a dispatch of its own.
    size_t rows_left = std::min(n_rows - row, MAX_ROWS_PER_DISPATCH);
    rows_per_group = std::min(rows_per_group, rows_left);
    size_t n_groups = rows_left / rows_per_group;

    int index = 0;
    for (const array& in : inputs) {
      compute_encoder.set_input_array(in, index++, in.nbytes() / n_rows * row);
    }
    compute_encoder.set_output_array(out, index++, out.nbytes() / n_rows * row);
    compute_encoder.set_bytes(axis_size, index);
    compute_encoder.dispatch_threadgroups(
        MTL::Size(n_groups, 1, 1),
        MTL::Size(rows_per_group * row_threads, 1, 1));
    row += n_groups * rows_per_group;
  }
}

} // namespace

bool CrossEntropy::use_fallback(Stream s) {
  return s.device == Device::cpu;
}

void CrossEntropy::eval_gpu(
    const std::vector<array>& inputs,
    std::vector<array>& outputs) {
  auto& s = stream();
  auto& loss = outputs[0];

  if (loss.size() == 0) {
    loss.set_data(allocator::malloc(0));
    return;
  }

  // With no classes every target is out of range.
  if (inputs[0].size() == 0) {
    array nan(std::numeric_limits<float>::quiet_NaN());
    fill_gpu(nan, loss, s);
    metal::get_command_encoder(s).add_temporary(std::move(nan));
    return;
  }

  array logits = ensure_row_contiguous(inputs[0], s);
  array targets = ensure_row_contiguous(inputs[1], s);
  loss.set_data(allocator::malloc(loss.nbytes()));
  dispatch_rows("cross_entropy", {logits, targets}, loss, s);
}

void CrossEntropyVJP::eval_gpu(
    const std::vector<array>& inputs,
    std::vector<array>& outputs) {
  auto& s = stream();
  auto& grad = outputs[0];

  if (grad.size() == 0) {
    grad.set_data(allocator::malloc(0));
    return;
  }

  // Write over the logits if they are donatable or a copy. That copy is not a
  // temporary: it is the output, and temporaries are left out of the fences.
  bool copy_logits = !inputs[0].flags().row_contiguous;
  bool in_place = copy_logits || inputs[0].is_donatable();
  array logits = copy_logits ? contiguous_copy_gpu(inputs[0], s) : inputs[0];
  if (in_place) {
    grad.copy_shared_buffer(logits);
  } else {
    grad.set_data(allocator::malloc(grad.nbytes()));
  }

  array targets = ensure_row_contiguous(inputs[1], s);
  array loss = ensure_row_contiguous(inputs[2], s);
  array cotangent = ensure_row_contiguous(inputs[3], s);
  dispatch_rows(
      "cross_entropy_vjp", {logits, targets, loss, cotangent}, grad, s);
}

} // namespace mlx::core::fast
