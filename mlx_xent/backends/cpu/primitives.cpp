// The kernels as an MLX primitive, and its Python module.

#include <stdexcept>

#include <sys/mman.h>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

#include "kernels.h"

namespace mx = mlx::core;
namespace nb = nanobind;

namespace xent {
namespace {

using Arrays = std::vector<mx::array>;

// What an array has a number for.
enum class Per { logit, row, class_, mix, call };

struct Field {
  const char* name;
  View Call::* view;
  Per per = Per::row;
  bool is_integer = false;
};

#define FIELD(name, ...) {#name, &Call::name, __VA_ARGS__}

constexpr Field kFields[] = {
    FIELD(logits, Per::logit),
    FIELD(teacher, Per::logit),
    FIELD(labels, Per::row, true),
    FIELD(mix, Per::mix),
    FIELD(probabilities, Per::logit),
    FIELD(class_weights, Per::class_),
    FIELD(max),
    FIELD(log_sum),
    FIELD(score),
    FIELD(qz_sum),
    FIELD(q_sum),
    FIELD(pz_sum),
    FIELD(argmax, Per::row, true),
    FIELD(nll),
    FIELD(spread),
    FIELD(lse_squared),
    FIELD(lse),
    FIELD(entropy),
    FIELD(weights),
    FIELD(loss),
    FIELD(total, Per::call),
    FIELD(count, Per::call),
    FIELD(value),
    FIELD(student_max),
    FIELD(student_log_sum),
    FIELD(student_kl),
    FIELD(teacher_max),
    FIELD(teacher_log_sum),
    FIELD(teacher_kl),
    FIELD(cotangent),
    FIELD(gradient, Per::logit),
    FIELD(teacher_gradient, Per::logit)};

struct Kernel {
  const char* name;
  const char* name_in_graph;
  void (*run)(const Call&);
};

constexpr Kernel kKernels[] = {
    {"statistics", "CrossEntropyStatistics", statistics},
    {"gradient", "CrossEntropyGradient", gradient},
    {"divergence", "Divergence", divergence},
    {"divergence_gradient", "DivergenceGradient", divergence_gradient}};

// A call but for its arrays: `fields` are its inputs, logits first, and then
// its outputs.
struct Signature {
  const Kernel* kernel;
  Settings settings;
  std::vector<const Field*> fields;
};

Type type_of(mx::Dtype dtype) {
  return dtype == mx::float16 ? Type::float16
      : dtype == mx::bfloat16 ? Type::bfloat16
      : dtype == mx::float64  ? Type::float64
      : dtype == mx::int32    ? Type::int32
      : dtype == mx::int64    ? Type::int64
                              : Type::float32;
}

// `axis` is the class axis, or -1 for an array with one value per row.
View view_of(mx::array& a, int axis) {
  View view{a.data<char>(), type_of(a.dtype()), int(a.itemsize())};
  std::vector<Dim> dims;
  for (int d = 0; d < int(a.ndim()); ++d) {
    Dim dim{a.shape(d), a.strides()[d]};
    if (d == axis) {
      view.class_stride = dim.stride;
    } else if (!dims.empty() && dims.back().stride == dim.size * dim.stride) {
      dims.back() = {dims.back().size * dim.size, dim.stride};
    } else if (dim.size > 1) {
      dims.push_back(dim);
    }
  }
  if (!dims.empty()) {
    view.row_dims = std::move(dims);
  }
  return view;
}

// With small pages, faulting in a new gradient takes longer than computing it.
void prefer_huge_pages([[maybe_unused]] mx::array& a) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  auto address = reinterpret_cast<uintptr_t>(a.data<char>());
  uintptr_t begin = (address + page - 1) / page * page;
  uintptr_t end = (address + a.nbytes()) / page * page;
  if (begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

void run(const Signature& signature, Arrays& arrays) {
  int axis = signature.settings.axis;
  int64_t classes = arrays[0].shape(axis), size = arrays[0].size();
  Call call{signature.settings, size / classes, classes};
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Field& field = *signature.fields[i];
    call.*field.view = view_of(
        arrays[i],
        field.per == Per::logit     ? axis
            : field.per == Per::row ? -1
                                    : 0);
  }
  signature.kernel->run(call);
}

// MLX 0.32.2 vmaps the inside of a custom function, then discards the result
// for that of the custom rule. This is that result: evaluating it is an error.
class Vmapped : public mx::Primitive {
 public:
  using Primitive::Primitive;

  void eval_cpu(const Arrays&, Arrays&) override {
    throw std::runtime_error("[mlx_xent] The CPU kernels have no vmap rule.");
  }

  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    eval_cpu(inputs, outputs);
  }

  DEFINE_NAME(CrossEntropyVmapped)
};

// It has no is_equivalent: mx.compile fails on equal ops with several outputs.
class CrossEntropy : public mx::Primitive {
 public:
  CrossEntropy(
      mx::Stream stream,
      Signature signature,
      std::vector<mx::Shape> shapes,
      std::vector<mx::Dtype> dtypes)
      : Primitive(stream),
        signature_(std::move(signature)),
        shapes_(std::move(shapes)),
        dtypes_(std::move(dtypes)) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    Arrays arrays;
    for (const auto& in : inputs) {
      arrays.push_back(mx::array::unsafe_weak_copy(in));
    }
    for (auto& out : outputs) {
      out.set_data(mx::allocator::malloc(out.nbytes()));
      prefer_huge_pages(out);
      arrays.push_back(mx::array::unsafe_weak_copy(out));
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [signature = signature_, arrays = std::move(arrays)]() mutable {
          run(signature, arrays);
        });
  }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::runtime_error("[mlx_xent] The CPU kernels need a CPU stream.");
  }

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    int batch = 1;
    for (size_t i = 0; i < inputs.size(); ++i) {
      batch = axes[i] >= 0 ? inputs[i].shape(axes[i]) : batch;
    }
    std::vector<mx::Shape> shapes = shapes_;
    for (auto& shape : shapes) {
      shape.insert(shape.begin(), batch);
    }
    auto vmapped = std::make_shared<Vmapped>(stream());
    return {
        mx::array::make_arrays(shapes, dtypes_, vmapped, inputs),
        std::vector<int>(shapes.size(), 0)};
  }

  const char* name() const override {
    return signature_.kernel->name_in_graph;
  }

 private:
  Signature signature_;
  std::vector<mx::Shape> shapes_; // of the outputs
  std::vector<mx::Dtype> dtypes_;
};

void require(bool condition, const std::string& need) {
  if (!condition) {
    throw std::invalid_argument(
        "[mlx_xent] The CPU kernels need " + need + ".");
  }
}

template <typename Entry, size_t N>
const Entry* find(const Entry (&table)[N], nb::handle key) {
  auto name = nb::cast<std::string>(key);
  for (const Entry& entry : table) {
    if (name == entry.name) {
      return &entry;
    }
  }
  throw std::invalid_argument("[mlx_xent] The CPU kernels have no " + name);
}

mx::Shape shape_of(Per per, mx::Shape logits, int axis) {
  if (per == Per::call) {
    return {};
  } else if (per == Per::row) {
    logits.erase(logits.begin() + axis);
  } else if (per != Per::logit) {
    return {per == Per::mix ? 2 : logits[axis]};
  }
  return logits;
}

Settings settings_from(nb::kwargs given) {
  auto get = [&]<typename T>(const char* name, T otherwise) {
    return given.contains(name) ? nb::cast<T>(given[name]) : otherwise;
  };
  std::optional<double> none;
  return {
      get("axis", 0),
      get("threads", 1),
      {get("scale", 1.0), get("softcap", none)},
      {get("teacher_scale", 1.0), get("teacher_softcap", none)},
      get("beta", none),
      given.contains("nll_factor"),
      get("ignore_index", std::optional<uint64_t>()),
      get("ignore_invalid", false),
      get("nll_factor", 1.0),
      get("z_loss", 0.0)};
}

// Runs a kernel on the named inputs, and returns the named outputs.
// Everything is checked here, since a kernel cannot report an error.
nb::list apply(
    nb::str kernel,
    const mx::array& logits,
    nb::dict inputs,
    nb::list outputs,
    nb::kwargs given) {
  Settings settings = settings_from(given);
  require(mx::issubdtype(logits.dtype(), mx::floating), "float logits");
  require(inputs.contains("labels"), "labels");
  int axis = settings.axis;
  require(axis >= 0 && axis < int(logits.ndim()), "an axis of the logits");
  require(logits.size() > 0, "at least one row and one class");

  mx::Stream stream = mx::default_stream(mx::Device::cpu);
  Signature signature{find(kKernels, kernel), settings, {kFields}};
  Arrays arrays{logits};
  mx::Dtype teacher = inputs.contains("teacher")
      ? nb::cast<mx::array>(inputs["teacher"]).dtype()
      : logits.dtype();
  bool is_double = logits.dtype() == mx::float64 || teacher == mx::float64;
  mx::Dtype accumulator = is_double ? mx::float64 : mx::float32;
  for (auto [name, value] : inputs) {
    const Field* field = find(kFields, name);
    auto a = nb::cast<mx::array>(value);
    require(
        field->is_integer ? a.dtype() == mx::int32 || a.dtype() == mx::int64
                          : mx::issubdtype(a.dtype(), mx::floating),
        "int32 or int64 labels, and floats otherwise");
    if (field->per == Per::class_) { // gathered, so not converted as it is read
      a = mx::astype(a, accumulator, stream);
    }
    mx::Shape shape = shape_of(field->per, logits.shape(), axis);
    arrays.push_back(mx::broadcast_to(a, shape, stream));
    signature.fields.push_back(field);
  }

  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (nb::handle name : outputs) {
    const Field* field = find(kFields, name);
    shapes.push_back(shape_of(field->per, logits.shape(), axis));
    dtypes.push_back(
        field->view == &Call::gradient               ? logits.dtype()
            : field->view == &Call::teacher_gradient ? teacher
            : field->is_integer                      ? mx::int32
                                                     : accumulator);
    signature.fields.push_back(field);
  }
  auto primitive = std::make_shared<CrossEntropy>(
      stream, std::move(signature), shapes, dtypes);
  nb::list results;
  for (auto& out : mx::array::make_arrays(shapes, dtypes, primitive, arrays)) {
    results.append(nb::cast(std::move(out)));
  }
  return results;
}

} // namespace
} // namespace xent

NB_MODULE(_xent_cpu, m) {
  m.def("apply", &xent::apply);
}
