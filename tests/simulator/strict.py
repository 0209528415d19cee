"""Rejects programs that are valid C++ but not valid Metal 3.1."""

import re

from tests.simulator import source
from tests.simulator.toolchain import CompileError, clang

MAX_BUFFERS = 31
ADDRESS_SPACES = {"device": 1, "constant": 2, "threadgroup": 3}
FORBIDDEN = re.compile(r"\b(double|long\s+long|goto|new|virtual|thread_local)\b")
ARRAY_PARAMETER = re.compile(rf"(\b(?:{source.SPACES})\b[\w ]*) (\w+)\[\w*\](?=\s*[,)])")
BUILTIN_TYPES = (
    r"void|(?:bool|u?char|u?short|u?int|u?long|half|b?float)[234]?"
    r"|u?int\d+_t|b?float16_t|size_t|unsigned"
)


def check_text(text):
    own = re.sub(r'"[^"\n]*"', '""', source.own_text(text))
    if match := FORBIDDEN.search(own):
        raise CompileError(f"Metal has no `{match[1]}`")

    declared = re.findall(r"\b(?:struct|class|typename|using)\s+(\w+)", own)
    declared += re.findall(r"\btypedef\b[^;]*?(\w+)\s*;", own)
    types = "|".join([BUILTIN_TYPES, "vec", *declared])
    pointer = rf"(?:[\w:]+\s+)*(?:\w+::)*\b(?:{types})\b(?:<[^<>;]*>)?(?:\s+\w+)*\s*[*&](?!&)"
    for match in re.finditer(pointer, own):
        if not re.search(rf"\b({source.SPACES})\b", match[0]):
            raise CompileError(f"`{match[0]}` needs an address space")


def check_bindings(text):
    for name, signature in source.signatures(text).items():
        indices = [p.index for p in signature.buffers]
        if len(set(indices)) < len(indices) or max(indices, default=0) >= MAX_BUFFERS:
            raise CompileError(f"{name} needs distinct buffer indices below {MAX_BUFFERS}")


def syntax_tree(text, warnings):
    """Compiles with Metal's address spaces as clang's, and returns the tree as text."""
    text = source.THREADGROUP_VARIABLE.sub(r"static \g<0>", source.without_attributes(text))
    text = ARRAY_PARAMETER.sub(r"\1* \2", text)  # clang refuses these an address space
    flags = [f"-D{name}=__attribute__((address_space({n})))" for name, n in ADDRESS_SPACES.items()]
    flags += ["-Dthread=", "-Werror=vla", "-Werror=return-type"]
    flags += ["-Wall", "-Wextra", "-Werror"] if warnings else []
    return clang(text, *flags, "-fsyntax-only", "-Xclang", "-ast-dump")


def check_variable(line, scope, kernels):
    name, type_ = re.search(r"(\w*) '([^']*)'", line).groups()
    functions = [node for node in scope if re.match(r"FunctionDecl|CXX\w+Decl.*\(", node)]
    if re.search(r"threadgroup|address_space\(3\)", type_) and not re.search(r"[*&]", type_):
        if not functions or re.search(r"(\w*) '", functions[-1])[1] not in kernels:
            raise CompileError(f"threadgroup variable {name} is outside a kernel function")
    elif (not functions or "' static" in line) and not re.search(r"\bconstant\b|space\(2", line):
        raise CompileError(f"{name} outlives a thread, so it must be in the constant address space")


def check_tree(tree, kernels):
    scope = []
    for indent, line in re.findall(r"^([|` ]*-)(.*)", tree, re.M):
        scope[len(indent) // 2 - 1 :] = [line]
        if line.startswith("LambdaExpr"):
            raise CompileError("Metal has no lambdas")
        if line.endswith("'__bf16' <FloatingCast>"):
            raise CompileError("a conversion to bfloat must be explicit")
        if "<AddressSpaceConversion>" in line:
            raise CompileError("a cast cannot change the address space")
        if line.startswith("VarDecl"):
            check_variable(line, scope, kernels)


def check(text, warnings):
    """Raises CompileError for preprocessed `text`. `warnings` adds -Wall -Wextra -Werror."""
    check_text(text)
    check_bindings(text)
    check_tree(syntax_tree(text, warnings), source.kernel_functions(text))
