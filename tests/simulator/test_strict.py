import pytest

from tests.simulator import UTILS, CompileError, check, jit_source
from tests.simulator.source import KERNELS
from tests.wheels import ROOT


def program(body="", header="", parameter="const device float* x"):
    return f"""
        #include <metal_stdlib>
        using namespace metal;
        {header}
        [[kernel]] void f({parameter}, device float* y, constant int& n) {{
          y[0] = x[n];
          {body}
        }}"""


INVALID = {
    "double": (program("double d = x[0]; y[0] = d;"), "no `double`"),
    "long long": (program("long long i = n; y[i] = 0;"), "no `long long`"),
    "goto": (program("goto end; end: y[0] = 0;"), "no `goto`"),
    "lambda": (program("y[0] = [](float v) { return v; }(x[0]);"), "no lambdas"),
    "bare pointer": (program("float v[2] = {}; float* p = v; y[0] = *p;"), "needs an address"),
    "bare reference": (program(header="inline void g(float& v) { v = 0; }"), "needs an address"),
    "bare member": (program(header="template <class T> struct S { const T* p; };"), "needs an"),
    "device as thread": (program("thread float* p = y; *p = 0;"), "cannot initialize"),
    "constant as device": (program("const device int* p = &n; y[*p] = 0;"), "cannot initialize"),
    "cast across spaces": (program("*(threadgroup float*)y = 0;"), "change the address space"),
    "implicit bfloat": (program("bfloat b = x[0]; y[0] = b;"), "bfloat must be explicit"),
    "bfloat from literal": (program("bfloat b = 1.0f; y[0] = b;"), "bfloat must be explicit"),
    "global": (program("y[0] = N;", "constexpr int N = 4;"), "constant address space"),
    "static local": (program("static int calls; y[0] = calls++;"), "constant address space"),
    "threadgroup in a helper": (
        program(header="inline float g() { threadgroup float s[2]; s[0] = 0; return s[0]; }"),
        "outside a kernel",
    ),
    "libc function": (program("y[0] = expm1(x[0]);"), "undeclared identifier"),
    "libc header": (program(header="#include <cmath>"), "not found"),
    "mixed max": (program("y[0] = max(n, 1u);"), "ambiguous"),
    "variable length array": (program("float v[n]; v[0] = 0; y[0] = v[0];"), "variable length"),
    "write to an input": (program("x[0] = 0;"), "read-only"),
    "C++17": (program("if constexpr (true) { y[0] = 0; }"), r"C\+\+17"),
    "unused variable": (program("int unused = n;"), "unused variable"),
    "sign comparison": (program("y[0] = n < uint(x[0]);"), "different signs"),
    "unknown attribute": (program(parameter="uint x [[thread_id]]"), "not a buffer or a known"),
    "buffer 31": (program(parameter="device float* x [[buffer(31)]]"), "indices below 31"),
    "defines.h twice in JIT": (UTILS + jit_source("defines.h"), "redefinition"),
}


@pytest.mark.parametrize("name", INVALID)
def test_the_strict_check_rejects_invalid_metal(name):
    source, message = INVALID[name]
    with pytest.raises(CompileError, match=message):
        check(source)


def test_the_strict_check_accepts_valid_address_spaces_and_conversions():
    header = """
        constant constexpr int N = 4;
        template <class T> struct Row { const device T* p; };
        inline void g(thread float& v, threadgroup float* s) { v = s[0]; }"""
    body = """
        threadgroup float s[N];
        Row<float> row = {x};
        float v = 0.5 * row.p[0];
        g(v, s);
        bfloat b = bfloat(v);
        half h = v;
        y[0] = b * v + h;"""
    check(program(body, header))


def test_the_strict_check_accepts_mlxs_logsumexp():
    instance = 'instantiate_kernel("a", logsumexp, bfloat16_t)'
    instance += 'instantiate_kernel("b", logsumexp_looped, half)'
    check(UTILS + jit_source("logsumexp.h") + instance)


def test_the_strict_check_accepts_the_series_kernels():
    check((ROOT / "src" / KERNELS / "cross_entropy.metal").read_text())
