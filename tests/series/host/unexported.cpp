// Stand-ins for what the host code calls but the Linux library does not export.

#include <cstring>

#include "mlx/backend/common/compiled.h"
#include "mlx/backend/gpu/copy.h"
#include "mlx/backend/metal/utils.h"
#include "pipe.h"

namespace mlx::core {

std::string type_to_name(const array& a) {
  std::ostringstream name;
  name << a.dtype();
  return name.str();
}

std::string get_type_string(Dtype dtype) {
  std::ostringstream name;
  name << dtype << "_t";
  return dtype == float32 ? "float" : name.str();
}

namespace {

void enqueue_copy(const array& in, Strides strides, array& out, Stream s) {
  out.set_data(allocator::malloc(out.nbytes()));
  metal::Binding from(metal::Binding::Input, in);
  metal::Binding to(metal::Binding::Output, out);
  metal::get_command_encoder(s).enqueue([=, shape = out.shape()]() mutable {
    int64_t n = to.item_size;
    for (size_t i = 0; i < to.size / n; i++) {
      char* element = from.data() + n * elem_to_loc(i, shape, strides);
      std::memcpy(to.data() + n * i, element, n);
    }
  });
}

} // namespace

array contiguous_copy_gpu(const array& in, const Stream& s) {
  send("copy", in.dtype());
  array out(in.shape(), in.dtype(), nullptr, {});
  enqueue_copy(in, in.strides(), out, s);
  return out;
}

// Like MLX's, this gives an empty output no buffer.
void fill_gpu(const array& value, array& out, const Stream& s) {
  if (out.size() > 0) {
    enqueue_copy(value, Strides(out.ndim(), 0), out, s);
  }
}

} // namespace mlx::core
