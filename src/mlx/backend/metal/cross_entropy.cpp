#include <algorithm>
#include <limits>

#include "mlx/backend/gpu/copy.h"
#include "mlx/backend/metal/device.h"
#include "mlx/backend/metal/kernels.h"
#include "mlx/backend/metal/utils.h"
#include "mlx/fast_primitives.h"

namespace mlx::core::fast {

namespace {

constexpr int CROSS_ENTROPY_LOOPED_LIMIT = 4096;
constexpr size_t LOOPED_GROUP_SIZE = 512;

// These match kernels/cross_entropy.h.
constexpr size_t SIMD_SIZE = 32;
constexpr size_t BLOCK_N_READS = 16;

array ensure_row_contiguous(const array& x, const Stream& s) {
  if (x.flags().row_contiguous) {
    return x;
  }
  array x_copy = contiguous_copy_gpu(x, s);
  metal::get_command_encoder(s).add_temporary(x_copy);
  return x_copy;
}

// The kernel for a row of logits and its number of threads.
std::pair<MTL::ComputePipelineState*, size_t>
select_kernel(const std::string& name, const array& logits, const Stream& s) {
  auto& d = metal::device(s.device);
  std::string suffix = name + "_" + type_to_name(logits);
  int axis_size = logits.shape(-1);

  // Reads are aligned to 16 bytes, so they can begin before the row.
  size_t extent = axis_size + 16 / logits.itemsize() - 1;
  size_t n_threads = SIMD_SIZE * ceildiv(extent, SIMD_SIZE * BLOCK_N_READS);
  if (axis_size <= CROSS_ENTROPY_LOOPED_LIMIT) {
    auto kernel = get_cross_entropy_kernel(d, "block_" + suffix, logits);
    if (n_threads <= kernel->maxTotalThreadsPerThreadgroup()) {
      return {kernel, n_threads};
    }
  }
  auto kernel = get_cross_entropy_kernel(d, "looped_" + suffix, logits);
  size_t limit = kernel->maxTotalThreadsPerThreadgroup();
  return {kernel, std::min(LOOPED_GROUP_SIZE, limit - limit % SIMD_SIZE)};
}

// Rows go along y and z, since x is limited to 2^32 threads in all.
MTL::Size one_group_per_row(const array& loss) {
  auto rows = get_2d_grid_dims(loss.shape(), loss.strides());
  return MTL::Size(1, rows.width, rows.height);
}

} // namespace

bool CrossEntropy::use_fallback(Stream s) {
  return s.device == Device::cpu;
}

void CrossEntropy::eval_gpu(
    const std::vector<array>& inputs,
    std::vector<array>& outputs) {
  auto& s = stream();
  auto& compute_encoder = metal::get_command_encoder(s);
  auto& loss = outputs[0];

  if (loss.size() == 0) {
    loss.set_data(allocator::malloc(0));
    return;
  }

  // With no classes every target is out of range.
  if (inputs[0].size() == 0) {
    array nan(std::numeric_limits<float>::quiet_NaN());
    fill_gpu(nan, loss, s);
    compute_encoder.add_temporary(std::move(nan));
    return;
  }

  array logits = ensure_row_contiguous(inputs[0], s);
  array targets = ensure_row_contiguous(inputs[1], s);
  loss.set_data(allocator::malloc(loss.nbytes()));

  int axis_size = logits.shape(-1);
  auto [kernel, n_threads] = select_kernel("cross_entropy", logits, s);
  compute_encoder.set_compute_pipeline_state(kernel);
  compute_encoder.set_input_array(logits, 0);
  compute_encoder.set_input_array(targets, 1);
  compute_encoder.set_output_array(loss, 2);
  compute_encoder.set_bytes(axis_size, 3);
  compute_encoder.dispatch_threadgroups(
      one_group_per_row(loss), MTL::Size(n_threads, 1, 1));
}

void CrossEntropyVJP::eval_gpu(
    const std::vector<array>& inputs,
    std::vector<array>& outputs) {
  auto& s = stream();
  auto& compute_encoder = metal::get_command_encoder(s);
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

  // A sum or mean gives a broadcast scalar, which needs no copy.
  int cotangent_stride = inputs[3].data_size() == 1 ? 0 : 1;
  array cotangent =
      cotangent_stride == 0 ? inputs[3] : ensure_row_contiguous(inputs[3], s);

  int axis_size = logits.shape(-1);
  auto [kernel, n_threads] = select_kernel("cross_entropy_vjp", logits, s);
  compute_encoder.set_compute_pipeline_state(kernel);
  compute_encoder.set_input_array(logits, 0);
  compute_encoder.set_input_array(targets, 1);
  compute_encoder.set_input_array(loss, 2);
  compute_encoder.set_input_array(cotangent, 3);
  compute_encoder.set_output_array(grad, 4);
  compute_encoder.set_bytes(axis_size, 5);
  compute_encoder.set_bytes(cotangent_stride, 6);
  compute_encoder.dispatch_threadgroups(
      one_group_per_row(loss), MTL::Size(n_threads, 1, 1));
}

} // namespace mlx::core::fast
