// The wheel's list of exportable primitives cannot be extended, so this checks
// what export.cpp needs of each entry that the series adds to it.

#include <type_traits>

#include "mlx/fast_primitives.h"

using namespace mlx::core;
using namespace mlx::core::fast;

template <typename T>
using State = decltype(std::declval<T>().state());

// RMSNorm is exported, and stands for its fallback with the same type.
template <typename T>
constexpr bool exportable = std::is_constructible_v<T, Stream, State<T>> &&
    std::is_same_v<State<T>, State<RMSNorm>::first_type>;

#define SERIALIZE_PRIMITIVE(T) exportable<T>

constexpr bool entries[] = {
#include "primitives.inc"
};
static_assert(sizeof(entries) == 2 && entries[0] && entries[1]);
