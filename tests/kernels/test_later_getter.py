"""Our kernels behind the getters of a later MLX, whose text no wheel has.

A getter can only instantiate what MLX's header declares, and ask for what its library holds.
"""

import re

import pytest

from tests.kernels.launch import HEADER, METAL_FILE, METAL_TYPES, Kernels, instantiation
from tests.kernels.reference import DTYPES, assert_matches, random_case
from tests.simulator import UTILS, CompileError, check, compile_library, jit_source, source
from tests.wheels import LATER_VERSION, unpacked

FUNCTIONS = ["cross_entropy", "cross_entropy_vjp"]


def their_header():
    return jit_source("cross_entropy.h", LATER_VERSION, ours=False)


def kinds(template):
    """The kind and the default of each template parameter."""
    return re.findall(r"(typename|int)\s*\w*\s*(?:=\s*(\w+))?", template)


def interface(header):
    """Each kernel's template parameters and function parameters, in the plainest spelling."""
    text = source.preprocess(UTILS + header, LATER_VERSION)
    text = source.own_text(text).replace("int32_t", "int").replace("CROSS_ENTROPY_N_READS", "4")
    templates = re.findall(r"template <([^<>]*)>\s*\[\[kernel\]\] void (\w+)", text)
    functions = source.kernel_functions(text)
    return {
        name: (kinds(template), [(p.type, p.attribute, p.index) for p in functions[name]])
        for template, name in templates
    }


def test_our_header_declares_the_same_templates_as_a_later_mlx():
    ours = interface(HEADER)
    assert list(ours) == FUNCTIONS
    assert len(ours["cross_entropy"][0]) == 3
    assert ours == interface(their_header())


def test_our_library_holds_the_same_kernel_names_as_a_later_mlx():
    metallib = (unpacked("mlx-metal", LATER_VERSION) / "lib/mlx.metallib").read_bytes()
    theirs = {name.decode() for name in re.findall(rb"\0(cross_entropy_\w+)\0", metallib)}
    assert len(theirs) == 6
    assert set(compile_library(METAL_FILE, LATER_VERSION)) == theirs


class AnyGetter(Kernels):
    """Both functions in one library, with as many template arguments as are given."""

    def __init__(self, *arguments):
        super().__init__()
        self.arguments = arguments

    def kernel(self, function, dtype):
        lines = [instantiation(f, f, METAL_TYPES[dtype], *self.arguments) for f in FUNCTIONS]
        return compile_library(UTILS + HEADER + "".join(lines), LATER_VERSION)[function]


@pytest.mark.parametrize(
    "dtype, arguments",
    list(zip(DTYPES, [(), ("float",), ("float", "CROSS_ENTROPY_N_READS")], strict=True)),
)
def test_a_getter_may_give_the_kernels_any_number_of_template_arguments(dtype, arguments):
    for size in 10, 1027, 16387:
        case = random_case((3, size), dtype)
        assert_matches(*AnyGetter(*arguments)(*case, donate=True), *case)


def test_our_kernels_can_be_instantiated_with_a_later_mlxs_parameter_types():
    lines = "".join(
        f"template void {name}<half>({', '.join(type_ for type_, _, _ in parameters)});\n"
        for name, (_, parameters) in interface(their_header()).items()
    ).replace(" T*", " half*")
    check(UTILS + HEADER + lines, LATER_VERSION)
    with pytest.raises(CompileError, match="does not refer to a function template"):
        check(UTILS + HEADER.replace("uint lsize", "ushort lsize") + lines, LATER_VERSION)
