#include "mlx/backend/metal/device.h"

#include "pipe.h"

namespace mlx::core::metal {

MTL::Library* Device::get_library(
    const std::string& name,
    const std::function<std::string()>& builder) {
  auto [entry, is_new] = libraries_.insert({name, {name}});
  if (is_new) {
    std::string source = builder();
    send("library", name, to_word(source.data(), source.size()));
  }
  return &entry->second;
}

MTL::ComputePipelineState* Device::get_kernel(const std::string& name) {
  MTL::Library precompiled{"mlx.metallib"};
  return get_kernel(name, &precompiled);
}

MTL::ComputePipelineState* Device::get_kernel(
    const std::string& name,
    MTL::Library* library) {
  send("pipeline", name, library->name);
  return &(kernels_[name] = {name, receive<size_t>()});
}

Binding::Binding(Kind kind, const array& a, size_t skip)
    : kind(kind),
      offset(a.offset() + skip),
      size(
          std::min(
              a.data_size() * a.itemsize() - skip,
              a.buffer_size() - offset)),
      item_size(a.itemsize()),
      start(a.data<char>() + skip),
      buffer(a.data_shared_ptr()) {}

Binding::Binding(const void* value, size_t size)
    : kind(Bytes),
      size(size),
      item_size(size),
      bytes(static_cast<const char*>(value), size) {}

char* Binding::data() {
  if (kind == Bytes) {
    return bytes.data();
  }
  if (buffer.expired()) {
    throw std::runtime_error("A buffer was freed before its command ran.");
  }
  return const_cast<char*>(start);
}

void CommandEncoder::dispatch_threadgroups(MTL::Size n, MTL::Size size) {
  enqueue([=, name = kernel_->name, bindings = std::move(bindings_)]() mutable {
    for (auto& [index, b] : bindings) {
      auto address = reinterpret_cast<size_t>(b.data());
      auto bytes = to_word(b.data(), b.size);
      bool output = b.kind == Binding::Output;
      send("bind", index, output, address, b.offset, b.item_size, bytes);
    }
    send(
        "dispatch",
        name,
        n.width,
        n.height,
        n.depth,
        size.width,
        size.height,
        size.depth);
    for (auto& [index, b] : bindings) {
      if (b.kind == Binding::Output) {
        receive_bytes().copy(b.data(), b.size);
      }
    }
  });
  bindings_.clear();
}

// What MLX does after eval_gpu: the command buffer holds each input's data,
// unless it was donated to the output.
void CommandEncoder::end_primitive(
    const std::vector<array>& inputs,
    const array& output) {
  auto& result = output.data_shared_ptr();
  if (!result) {
    throw std::runtime_error("The output has no buffer.");
  }
  for (auto& temporary : temporaries_) {
    if (temporary.data_shared_ptr() == result) {
      throw std::runtime_error("The output is a temporary and has no fence.");
    }
  }
  for (auto& input : inputs) {
    if (input.data_shared_ptr() != result) {
      held_.push_back(input.data_shared_ptr());
    }
  }
}

void CommandEncoder::synchronize() {
  for (auto& command : commands_) {
    command();
  }
  commands_.clear();
  temporaries_.clear();
  held_.clear();
}

Device& device(mlx::core::Device) {
  static Device instance;
  return instance;
}

CommandEncoder& get_command_encoder(Stream) {
  static CommandEncoder instance;
  return instance;
}

} // namespace mlx::core::metal
