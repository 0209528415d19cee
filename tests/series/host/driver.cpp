// Evaluates one loss and its gradient with the series' eval_gpu. The arrays,
// their ownership, the allocator and the graph's evaluation are MLX's own.

#include "mlx/memory.h"
#include "mlx/ops.h"
#include "mlx/transforms.h"
#include "mlx/utils.h"

// One translation unit, because parsing MLX's headers is most of the build.
#include "device.cpp"
#include "getters.cpp"
#include "mlx/backend/metal/cross_entropy.cpp"
#include "unexported.cpp"

// The library does not export these, and no transformation is run here.
namespace mlx::core::fast {

using Arrays = std::vector<array>;
using Axes = std::vector<int>;

std::pair<Arrays, Axes> Custom::vmap(const Arrays&, const Axes&) {
  throw std::logic_error("vmap");
}

Arrays Custom::jvp(const Arrays&, const Arrays&, const Axes&) {
  throw std::logic_error("jvp");
}

Arrays Custom::vjp(const Arrays&, const Arrays&, const Axes&, const Arrays&) {
  throw std::logic_error("vjp");
}

Arrays
CrossEntropy::vjp(const Arrays&, const Arrays&, const Axes&, const Arrays&) {
  throw std::logic_error("vjp");
}

} // namespace mlx::core::fast

using namespace mlx::core;

namespace {

bool use_jit;
std::string utils_source, header_source;

// MLX's evaluator has only the CPU here, so this leads it to eval_gpu.
template <typename Base>
struct OnFakeGpu : Base {
  explicit OnFakeGpu(Stream s) : Base(s, nullptr) {}

  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs)
      override {
    // Drain the CPU's queue, so that only the fake one holds buffers.
    synchronize(this->stream());
    this->eval_gpu(inputs, outputs);
    metal::get_command_encoder(this->stream())
        .end_primitive(inputs, outputs[0]);
  }
};

Shape receive_shape() {
  Shape shape(receive<size_t>());
  for (auto& size : shape) {
    size = receive<int>();
  }
  return shape;
}

// These match VIEWS in __init__.py.
array take_view(const array& x, const std::string& view, const Shape& shape) {
  Shape start(x.ndim(), 0), stop = x.shape(), step(x.ndim(), 1);
  if (view == "whole") {
    return broadcast_to(x, shape);
  } else if (view == "transposed") {
    return transpose(x);
  } else if (view == "offset") {
    start[0] = 1;
  } else if (view == "strided") {
    step.back() = 2;
  } else if (view == "reversed") {
    start[0] = x.shape(0) - 1;
    stop[0] = -x.shape(0) - 1;
    step[0] = -1;
  }
  return slice(x, start, stop, step);
}

array receive_array() {
  static const std::map<std::string, Dtype> dtypes = {
      {"float32", float32},
      {"float16", float16},
      {"bfloat16", bfloat16},
      {"int32", int32}};
  Dtype dtype = dtypes.at(receive());
  Shape shape = receive_shape();
  std::string bytes = receive_bytes();
  array base(allocator::malloc(bytes.size()), shape, dtype);
  bytes.copy(base.data<char>(), bytes.size());
  std::string view = receive();
  array result = take_view(base, view, receive_shape());
  eval(result);
  return result;
}

void run() {
  Stream s = default_stream(Device::cpu);
  send(
      "fallback",
      fast::CrossEntropy::use_fallback(s),
      fast::CrossEntropy::use_fallback(Stream(0, Device::gpu)));

  use_jit = receive<bool>();
  bool loss_first = receive<bool>();
  bool keep_logits = receive<bool>();
  utils_source = receive_bytes();
  header_source = receive_bytes();
  std::optional<array> logits = receive_array();
  array targets = receive_array();
  array cotangent = receive_array();

  auto forward = std::make_shared<OnFakeGpu<fast::CrossEntropy>>(s);
  auto backward = std::make_shared<OnFakeGpu<fast::CrossEntropyVJP>>(s);
  array loss(targets.shape(), float32, forward, {*logits, targets});
  array gradient(
      logits->shape(),
      logits->dtype(),
      backward,
      {*logits, targets, loss, cotangent});
  std::weak_ptr<array::Data> logits_buffer = logits->data_shared_ptr();
  if (!keep_logits) {
    logits.reset();
  }

  auto wait = [&] {
    synchronize(s);
    metal::get_command_encoder(s).synchronize();
  };
  wait();
  reset_peak_memory();
  if (loss_first) {
    eval(loss);
    wait();
  }
  eval(loss, gradient);
  wait();

  send(
      "result",
      to_word(loss.data<char>(), loss.nbytes()),
      to_word(gradient.data<char>(), gradient.nbytes()),
      gradient.data_shared_ptr() == logits_buffer.lock(),
      get_peak_memory());
}

} // namespace

const char* metal::utils() {
  return utils_source.c_str();
}

const char* metal::cross_entropy() {
  return header_source.c_str();
}

MTL::ComputePipelineState* mlx::core::get_cross_entropy_kernel(
    metal::Device& d,
    const std::string& name,
    const array& logits) {
  // Both definitions must have the type that kernels.h declares.
  decltype(&get_cross_entropy_kernel) getter =
      use_jit ? jit::get_cross_entropy_kernel : nojit::get_cross_entropy_kernel;
  return getter(d, name, logits);
}

int main() {
  std::ios::sync_with_stdio(false);
  run();
}
