// The kernels as MLX primitives, and their Python module.

#include <array>
#include <bitset>
#include <stdexcept>

#include <sys/mman.h>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

#include "kernels.h"

namespace mx = mlx::core;

namespace xent {
namespace {

using Arrays = std::vector<mx::array>;
using Arguments = std::vector<std::optional<mx::array>>;

// The order of the arguments. Those from kMax on are the gradient's alone.
enum Slot {
  kLogits,
  kLabels,
  kMix,
  kProbabilities,
  kClassWeights,
  kMax,
  kLogSum,
  kScore,
  kMass,
  kNll,
  kSpread,
  kLseSquared,
  kSlots
};

struct Options {
  int axis;
  double scale;
  std::optional<double> softcap;
  int threads;
  std::bitset<kSlots> present = {};

  bool operator==(const Options&) const = default;
};

mx::Dtype accumulator(const mx::array& logits) {
  return logits.dtype() == mx::float64 ? mx::float64 : mx::float32;
}

Type type_of(mx::Dtype dtype) {
  return dtype == mx::float16 ? Type::float16
      : dtype == mx::bfloat16 ? Type::bfloat16
      : dtype == mx::float64  ? Type::float64
                              : Type::float32;
}

// `axis` is the class axis, or -1 for an array with one value per row.
View view_of(mx::array& a, int axis) {
  View view{a.data<char>(), type_of(a.dtype())};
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

int class_axis(int slot, int axis) {
  if (slot == kLogits || slot == kProbabilities) {
    return axis;
  }
  return slot == kMix || slot == kClassWeights ? 0 : -1;
}

struct Inputs {
  std::array<View, kSlots> views;
  Rows rows;

  Inputs(Arrays& arrays, const Options& options) {
    auto next = arrays.begin();
    for (int slot = 0; slot < kSlots; ++slot) {
      if (options.present[slot]) {
        views[slot] = view_of(*next++, class_axis(slot, options.axis));
      }
    }
    rows = {
        int64_t(arrays[kLabels].size()),
        arrays[kLogits].shape(options.axis),
        options.scale,
        options.softcap,
        views[kLogits],
        views[kLabels],
        views[kMix],
        views[kProbabilities],
        views[kClassWeights]};
  }
};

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

Arrays weak_copies(const Arrays& arrays) {
  Arrays copies;
  for (const auto& a : arrays) {
    copies.push_back(mx::array::unsafe_weak_copy(a));
  }
  return copies;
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

// A `Step` names its kernel, and the input that its outputs are shaped like.
template <typename Step>
class Kernel : public mx::Primitive {
 public:
  Kernel(mx::Stream stream, Options options)
      : Primitive(stream), options_(options) {}

  void eval_cpu(const Arrays& inputs, Arrays& outputs) override {
    for (auto& out : outputs) {
      out.set_data(mx::allocator::malloc(out.nbytes()));
    }
    mx::cpu::get_command_encoder(stream()).dispatch(
        [in = weak_copies(inputs),
         out = weak_copies(outputs),
         options = options_]() mutable {
          Step::run(Inputs(in, options), out, options);
        });
  }

  void eval_gpu(const Arrays&, Arrays&) override {
    throw std::runtime_error("[mlx_xent] The CPU kernels need a CPU stream.");
  }

  std::pair<Arrays, std::vector<int>> vmap(
      const Arrays& inputs,
      const std::vector<int>& axes) override {
    mx::Shape shape = inputs[Step::kShape].shape();
    int axis = axes[Step::kShape];
    for (size_t i = 0; axis < 0 && i < inputs.size(); ++i) {
      if (axes[i] >= 0) {
        shape.insert(shape.begin(), inputs[i].shape(axes[i]));
        axis = 0;
      }
    }
    Arrays out = outputs(inputs, shape, std::make_shared<Vmapped>(stream()));
    return {out, std::vector<int>(out.size(), axis)};
  }

  std::vector<mx::Shape> output_shapes(const Arrays& inputs) override {
    return std::vector(Step::count(options_), inputs[Step::kShape].shape());
  }

  bool is_equivalent(const Primitive& other) const override {
    return options_ == static_cast<const Kernel&>(other).options_;
  }

  const char* name() const override {
    return Step::kName;
  }

  Arrays outputs(
      const Arrays& inputs,
      const mx::Shape& shape,
      const std::shared_ptr<Primitive>& primitive) const {
    size_t count = Step::count(options_);
    return mx::array::make_arrays(
        std::vector(count, shape),
        std::vector(count, Step::dtype(inputs[kLogits])),
        primitive,
        inputs);
  }

 private:
  Options options_;
};

struct StatisticsStep {
  static constexpr const char* kName = "CrossEntropyStatistics";
  static constexpr Slot kShape = kLabels;

  static size_t count(const Options& options) {
    return options.present[kMix] ? 5 : 3;
  }

  static mx::Dtype dtype(const mx::array& logits) {
    return accumulator(logits);
  }

  static void run(const Inputs& in, Arrays& out, const Options& options) {
    auto view = [&](size_t i) {
      return i < out.size() ? view_of(out[i], -1) : View{};
    };
    statistics(
        in.rows,
        {view(0), view(1), view(2), view(3), view(4)},
        options.threads);
  }
};

struct GradientStep {
  static constexpr const char* kName = "CrossEntropyGradient";
  static constexpr Slot kShape = kLogits;

  static size_t count(const Options&) {
    return 1;
  }

  static mx::Dtype dtype(const mx::array& logits) {
    return logits.dtype();
  }

  static void run(const Inputs& in, Arrays& out, const Options& options) {
    const auto& v = in.views;
    prefer_huge_pages(out[0]);
    gradient(
        in.rows,
        {v[kMax], v[kLogSum], v[kScore], {}, v[kMass]},
        {v[kNll], v[kSpread], v[kLseSquared]},
        view_of(out[0], options.axis),
        options.threads);
  }
};

void require(bool condition, const std::string& need) {
  if (!condition) {
    throw std::invalid_argument(
        "[mlx_xent] The CPU kernels need " + need + ".");
  }
}

mx::Shape shape_of(int slot, const mx::array& logits, int axis) {
  mx::Shape shape = logits.shape();
  if (slot == kMix || slot == kClassWeights) {
    return {slot == kMix ? 2 : shape[axis]};
  }
  if (class_axis(slot, axis) < 0) {
    shape.erase(shape.begin() + axis);
  }
  return shape;
}

// Everything is checked here, since a kernel cannot report an error.
template <typename Step>
Arrays apply(
    const Arguments& arguments,
    int axis,
    double scale,
    std::optional<double> softcap,
    int threads) {
  require(
      arguments.size() > kLabels && arguments.size() <= kSlots &&
          arguments[kLogits] && arguments[kLabels],
      "logits and labels");
  const mx::array& logits = *arguments[kLogits];
  require(axis >= 0 && axis < int(logits.ndim()), "an axis of the logits");
  require(logits.size() > 0, "at least one row and one class");

  mx::Stream stream = mx::default_stream(mx::Device::cpu);
  Options options{axis, scale, softcap, threads};
  Arrays inputs;
  for (int slot = 0; slot < int(arguments.size()); ++slot) {
    if (const auto& a = arguments[slot]) {
      require(
          slot == kLabels ? a->dtype() == mx::int32
                          : mx::issubdtype(a->dtype(), mx::floating),
          "int32 labels, and floats otherwise");
      inputs.push_back(
          mx::broadcast_to(*a, shape_of(slot, logits, axis), stream));
      options.present.set(slot);
    }
  }
  auto kernel = std::make_shared<Kernel<Step>>(stream, options);
  return kernel->outputs(inputs, inputs[Step::kShape].shape(), kernel);
}

} // namespace
} // namespace xent

NB_MODULE(_xent_cpu, m) {
  using namespace nanobind::literals;
  auto define = [&](const char* name, auto function) {
    m.def(
        name,
        function,
        "arrays"_a,
        "axis"_a,
        "scale"_a,
        "softcap"_a.none(),
        "threads"_a);
  };
  define("statistics", &xent::apply<xent::StatisticsStep>);
  define("gradient", &xent::apply<xent::GradientStep>);
}
