// Stands in for MLX's Metal device. Kernels are compiled and run by the test
// process, in the simulator.

#pragma once

#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "mlx/array.h"
#include "mlx/stream.h"

// Named by MLX's utils.h.
namespace NS {
constexpr int UTF8StringEncoding = 4;
struct String {
  static String* string(const char*, int);
};
} // namespace NS

namespace MTL {

struct CommandBuffer;
struct CommandQueue;
struct Library {
  std::string name;
};

struct Size {
  Size(size_t w, size_t h, size_t d) : width(w), height(h), depth(d) {}
  size_t width, height, depth;
};

struct ComputePipelineState {
  size_t maxTotalThreadsPerThreadgroup() const {
    return thread_limit;
  }
  std::string name;
  size_t thread_limit;
};

} // namespace MTL

namespace mlx::core::metal {

class Device {
 public:
  MTL::Library* get_library(
      const std::string& name,
      const std::function<std::string()>& builder);
  MTL::ComputePipelineState* get_kernel(const std::string& name);
  MTL::ComputePipelineState* get_kernel(
      const std::string& name,
      MTL::Library* library);

 private:
  std::map<std::string, MTL::Library> libraries_;
  std::map<std::string, MTL::ComputePipelineState> kernels_;
};

// As on Metal, binding a buffer does not keep it alive.
struct Binding {
  enum Kind { Input, Output, Bytes };
  Binding(Kind kind, const array& a, size_t skip = 0);
  Binding(const void* value, size_t size);

  // Throws if the buffer has been freed.
  char* data();

  Kind kind;
  size_t offset = 0;
  size_t size;
  size_t item_size;
  const char* start = nullptr;
  std::weak_ptr<array::Data> buffer;
  std::string bytes;
};

// One command buffer: nothing runs, and nothing that it holds is released,
// until synchronize().
class CommandEncoder {
 public:
  void set_compute_pipeline_state(MTL::ComputePipelineState* kernel) {
    kernel_ = kernel;
  }
  void set_input_array(const array& a, int index, int64_t offset = 0) {
    bindings_.insert_or_assign(index, Binding(Binding::Input, a, offset));
  }
  void set_output_array(array& a, int index, int64_t offset = 0) {
    bindings_.insert_or_assign(index, Binding(Binding::Output, a, offset));
  }
  template <typename T>
  void set_bytes(const T& value, int index) {
    bindings_.insert_or_assign(index, Binding(&value, sizeof(T)));
  }
  void add_temporary(array a) {
    temporaries_.push_back(std::move(a));
  }
  void dispatch_threadgroups(MTL::Size groups, MTL::Size group_size);
  void dispatch_threads(MTL::Size, MTL::Size); // named by MLX's utils.h
  void synchronize();

  // These two are for the stand-ins of MLX's other GPU code.
  void enqueue(std::function<void()> command) {
    commands_.push_back(std::move(command));
  }
  void end_primitive(const std::vector<array>& inputs, const array& output);

 private:
  MTL::ComputePipelineState* kernel_ = nullptr;
  std::map<int, Binding> bindings_;
  std::vector<std::function<void()>> commands_;
  std::vector<array> temporaries_;
  std::vector<std::shared_ptr<array::Data>> held_;
};

Device& device(mlx::core::Device);
CommandEncoder& get_command_encoder(Stream);

} // namespace mlx::core::metal
