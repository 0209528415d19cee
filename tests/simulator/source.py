"""Reads Metal source: preprocessing, kernel signatures, and translation to host C++."""

import functools
import itertools
import re
from dataclasses import dataclass

from tests import wheels
from tests.simulator.toolchain import HERE, CompileError, clang

KERNELS = "mlx/backend/metal/kernels"
UTILS = f'#include "{KERNELS}/utils.h"\n'  # what MLX's metal::utils() holds
SPACES = "device|constant|threadgroup|thread"

# In the order of Attributes in runtime.c.
ATTRIBUTES = [
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threads_per_threadgroup",
    "threadgroups_per_grid",
    "threads_per_grid",
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "threads_per_simdgroup",
]

LINE_MARKER = re.compile(r'^# \d+ ".*"(.*)\n', re.M)
METAL_ATTRIBUTE = re.compile(
    rf"\[\[\s*(?:kernel|host_name|buffer|{'|'.join(ATTRIBUTES)})\b.*?\]\]|\bkernel(?=\s+void)", re.S
)
THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\s+([\w:<>, ]+?)\s+(\w+)\s*((?:\[[^;]*\])?)\s*;")
DEFINITION = re.compile(r"(?:\[\[kernel\]\]|\bkernel)\s+void\s+(\w+)\s*\(([^{;]*)\)\s*\{")
INSTANTIATION = re.compile(
    r"template\s*\[\[host_name\(([^)]*)\)\]\]\s*\[\[kernel\]\]\s*decltype\(((\w+)<[^;]*?>)\)"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    attribute: str | None  # one of ATTRIBUTES, or None for a buffer
    index: int | None  # a buffer's binding

    @property
    def writable(self):
        return not re.search(r"\bconst(ant)?\b", self.type.split("*")[0])


@dataclass(frozen=True)
class Signature:
    function: str  # with its template arguments
    parameters: tuple[Parameter, ...]

    @property
    def buffers(self):
        return [p for p in self.parameters if p.attribute is None]


def mlx_headers(version=wheels.BASE_VERSION):
    return wheels.unpacked("mlx-metal", version) / "include"


def jit_source(header, version=wheels.BASE_VERSION, ours=True):
    """A header as `make_jit_source` embeds it: with its quoted includes written out.

    With `ours`, files in src/ come before those of MLX `version`.
    """
    roots = [wheels.ROOT / "src", mlx_headers(version)] if ours else [mlx_headers(version)]
    seen = set()

    def expand(name):
        if name in seen:
            return ""
        seen.add(name)
        path = next((root / name for root in roots if (root / name).exists()), roots[-1] / name)
        text = path.read_text("utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.*)"', lambda match: expand(match[1]), text, flags=re.M)

    return expand(f"{KERNELS}/{header}")


@functools.cache
def builtin_declarations(version):
    """bf16_math.h names every Metal builtin. One that is not modelled fails to load."""
    text = (mlx_headers(version) / KERNELS / "bf16_math.h").read_text("utf-8")
    names = sorted(set(re.findall(r"__metal_\w+", text)))
    return "".join(f"template <class T, class... A> T {name}(T, A...);\n" for name in names)


def preprocess(source, version):
    includes = ["-isystem", HERE / "include", "-I", wheels.ROOT / "src"]
    includes += ["-isystem", mlx_headers(version)]
    prelude = f'# 1 "builtins" 3\n{builtin_declarations(version)}# 1 "source.metal"\n'
    return clang(prelude + source, "-E", *includes)


def own_text(text):
    """Preprocessed text without MLX's headers and the standard library."""
    pieces = LINE_MARKER.split(text)[1:]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return "".join(piece for flags, piece in pairs if "3" not in flags)


def parse_parameters(text):
    declarations = re.split(r",(?![^<]*>)", text) if text.strip() else []
    taken = {int(index) for index in re.findall(r"\[\[buffer\((\d+)\)", text)}
    free = (index for index in itertools.count() if index not in taken)
    for declaration in declarations:
        match = re.fullmatch(r"\s*(.*?)\s*(\w+)\s*(?:\[\[(.*)\]\])?\s*", declaration, re.S)
        type_, name, attribute = match.groups()
        if attribute in ATTRIBUTES:
            yield Parameter(name, type_, attribute, None)
        elif re.search(r"\b(device|constant)\b.*[*&]", type_):
            explicit = re.fullmatch(r"buffer\((\d+)\)", attribute or "")
            yield Parameter(name, type_, None, int(explicit[1]) if explicit else next(free))
        else:
            raise CompileError(f"kernel parameter {name} is not a buffer or a known attribute")


def kernel_functions(text):
    """The parameters of each kernel function or template."""
    found = DEFINITION.findall(LINE_MARKER.sub("", text))
    return {name: tuple(parse_parameters(parameters)) for name, parameters in found}


def signatures(text):
    """The kernels that a library exports, by host name."""
    functions = kernel_functions(text)
    text = LINE_MARKER.sub("", text)
    result = {
        match[1]: Signature(match[1], functions[match[1]])
        for match in DEFINITION.finditer(text)
        if not text[: match.start()].rstrip().endswith(">")
    }
    for literals, function, template in INSTANTIATION.findall(text):
        name = "".join(re.findall(r'"(.*?)"', literals))
        if name in result:
            raise CompileError(f"two kernels are named {name}")
        result[name] = Signature(function, functions[template])
    return result


def without_attributes(text):
    return METAL_ATTRIBUTE.sub(lambda match: "\n" * match[0].count("\n"), text)


def entry_point(index, signature):
    arguments = []
    for p in signature.parameters:
        if p.attribute is None:
            kind = "Pointer" if "*" in p.type else "Reference"
            arguments.append(f"sim::{kind}{{buffers[{signature.buffers.index(p)}]}}")
        else:
            type_ = p.type.split()[-1]
            width = int(type_[-1]) if type_[-1].isdigit() else 1
            first = 3 * ATTRIBUTES.index(p.attribute)
            values = ", ".join(f"{type_.rstrip('23')}(ids[{first + i}])" for i in range(width))
            arguments.append(f"{type_}{{{values}}}")
    return (
        f'extern "C" __attribute__((no_sanitize("thread"), visibility("default")))\n'
        f"void sim_kernel_{index}(char** buffers, const unsigned* ids) {{\n"
        f"  {signature.function}({', '.join(arguments)});\n}}\n"
    )


def to_host(text, kernels):
    """C++ with an entry point `sim_kernel_<n>` for each of the signatures `kernels`."""
    shared = r'using \2_type = \1\3; auto& \2 = sim::shared<\2_type>("\2");'
    text = THREADGROUP_VARIABLE.sub(shared, without_attributes(text))
    text = re.sub(rf"\b({SPACES})\b", "", text)
    entries = "".join(entry_point(i, signature) for i, signature in enumerate(kernels))
    return (HERE / "include" / "entry.h").read_text() + text + entries
