"""The series' eval_gpu and kernel getters, run against the wheel's library and a fake device."""

import re
import sys

import numpy as np
import pytest

from benchmarks.support.series_kernels import dispatches
from tests.kernels.launch import HEADER, jit_library
from tests.kernels.reference import DTYPES, assert_matches, encode, random_case
from tests.series.host import View, evaluate
from tests.series.host.build import CXX, HOST_CODE, build_driver, build_for_mac
from tests.simulator import UTILS, CompileError, Fault, compile_library
from tests.wheels import BASE_VERSION, LATER_VERSION, unpacked

both_modes = pytest.mark.parametrize("jit", [False, True], ids=["nojit", "jit"])
short_and_long = pytest.mark.parametrize("size", [37, 4099], ids=["short", "long"])


@pytest.fixture(scope="module")
def driver():
    if sys.platform != "linux":
        pytest.skip("needs the Linux wheel's library; scripts/build.sh covers a Mac")
    if CXX is None:
        pytest.skip("needs a C++ compiler with libstdc++, as the wheel's library does")
    return build_driver()


def check(driver, *inputs, **options):
    run = evaluate(driver, *inputs, **options)
    assert_matches(run.loss, run.gradient, *run.inputs)
    return run


def as_view(array, name):
    """A View that equals `array`."""
    base = {
        "transposed": array.T,
        "offset": np.concatenate([array[-1:], array]),
        "strided": array.repeat(2, axis=-1),
        "reversed": array[::-1],
    }
    return View(base[name], name)


def test_the_primitives_fall_back_only_on_the_cpu(driver):
    run = check(driver, *random_case((2, 5), "float32"))
    assert run.uses_fallback == {"cpu": True, "gpu": False}


@both_modes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 33, 512, 513, 1024, 1025, 4096, 16385])
def test_the_host_code_dispatches_the_expected_kernels_and_grids(driver, jit, dtype, size):
    case = random_case((131 if size < 100 else 9, size), dtype)
    run = check(driver, *case, jit=jit)
    functions = ["cross_entropy", "cross_entropy_vjp"]
    plan = dispatches(len(case[0]), case[0][0].nbytes)
    assert run.dispatches == [
        (f"{f}_{dtype}", (groups, 1, 1), (threads, 1, 1))
        for f in functions
        for _, groups, threads in plan
    ]
    assert run.copies == []
    # Libraries are cached by name, so each function and dtype needs its own.
    assert run.sources == {f"{f}_{dtype}": jit_library(f, dtype) for f in functions if jit}


THREADS_PER_ROW = """
[[kernel]] void probe(constant int& axis_size, constant uint& lsize, device uint* out) {
  out[0] = xent::threads_per_row<float>(axis_size, lsize);
  out[1] = xent::threads_per_row<half>(axis_size, lsize);
}
"""


@pytest.mark.parametrize("column, dtype", [(0, "float32"), (1, "float16")])
def test_the_host_code_and_the_kernels_give_a_row_the_same_threads(driver, column, dtype):
    """Each has its own copy of the rule. With one row, a threadgroup is that row's threads."""
    probe = compile_library(UTILS + HEADER + THREADS_PER_ROW)["probe"]
    out = np.empty(2, np.uint32)
    for size in [(16 << n) + extra for n in range(8) for extra in (0, 1)]:
        _, _, (by_the_host, _, _) = evaluate(driver, *random_case((1, size), dtype)).dispatches[0]
        # Short rows must not take the threadgroup's size for theirs, so they are given another.
        lsize = by_the_host if by_the_host > 32 else 128
        probe([np.array(size, np.int32), np.array(lsize, np.uint32), out], (1, 1, 1), (1, 1, 1))
        assert out[column] == by_the_host, size


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@both_modes
def test_the_host_code_works_on_a_release_with_its_own_kernel(jit):
    later = build_driver(version=LATER_VERSION)
    for dtype in DTYPES:
        logits, targets, cotangent = random_case((3, 4099), dtype)
        assert check(later, logits, targets, cotangent, jit=jit, loss_first=True).donated
    run = check(later, as_view(logits, "strided"), targets, cotangent, jit=jit)
    assert run.copies == [dtype] * 2


@pytest.mark.parametrize("limit, expected", [(32, 32), (100, 96), (448, 448), (896, 512)])
def test_the_host_code_keeps_within_a_pipelines_thread_limit(driver, limit, expected):
    run = check(driver, *random_case((2, 50257), "bfloat16"), limit=limit)
    assert [threads for _, _, threads in run.dispatches] == [(expected, 1, 1)] * 2


@pytest.mark.parametrize(
    "limit, expected",
    [(32, [(8, 32), (1, 12)]), (100, [(2, 96), (1, 76)]), (896, [(2, 128), (1, 12)])],
)
@pytest.mark.parametrize("loss_first", [False, True], ids=["separate", "donated"])
def test_short_rows_share_threadgroups(driver, limit, expected, loss_first):
    """Four threads take 100 classes, and the rows that are left get a smaller threadgroup."""
    run = check(driver, *random_case((67, 100), "bfloat16"), limit=limit, loss_first=loss_first)
    assert [(groups[0], threads[0]) for _, groups, threads in run.dispatches] == expected * 2
    assert run.donated == loss_first


@pytest.mark.parametrize("rows, groups", [((), 1), ((3, 1, 5, 2), 30)])
def test_the_host_code_treats_all_leading_axes_as_rows(driver, rows, groups):
    run = check(driver, *random_case((*rows, 600), "float32"))
    assert [dispatch[1] for dispatch in run.dispatches] == [(groups, 1, 1)] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("loss_first", [False, True])
def test_more_rows_than_one_dispatch_takes_are_split_over_several(loss_first):
    driver = build_driver(planted("1 << 22", "4"))
    run = check(driver, *random_case((9, 1027), "float16"), loss_first=loss_first)
    assert [groups[0] for _, groups, _ in run.dispatches] == [4, 4, 1] * 2
    run = check(driver, *random_case((9, 37), "float16"), loss_first=loss_first)
    assert [threads[0] for _, _, threads in run.dispatches] == [8, 8, 2] * 2


@short_and_long
@pytest.mark.parametrize("name", ["transposed", "strided", "reversed"])
@pytest.mark.parametrize(
    "index, copies",
    [(0, ["float16"] * 2), (1, ["int32"] * 2), (2, ["float32"])],
    ids=["logits", "targets", "cotangent"],
)
def test_non_contiguous_input_is_copied(driver, size, name, index, copies):
    inputs = list(random_case((3, 2, size), "float16"))
    inputs[index] = as_view(inputs[index], name)
    assert check(driver, *inputs).copies == copies


@short_and_long
@pytest.mark.parametrize("loss_first", [False, True])
def test_inputs_that_begin_inside_their_buffers_are_not_copied(driver, size, loss_first):
    inputs = [as_view(x, "offset") for x in random_case((3, size), "bfloat16")]
    run = check(driver, *inputs, loss_first=loss_first)
    assert run.copies == [] and run.donated == loss_first


def test_broadcast_logits_and_targets_are_accepted_and_not_donated(driver):
    logits, targets, cotangent = random_case((3, 37), "float32")
    inputs = View(logits[0], shape=(3, 37)), View(targets[:1], shape=(3,)), cotangent
    assert not check(driver, *inputs, loss_first=True).donated


@pytest.mark.parametrize("shape", [(), (2,), (3, 1)])
def test_broadcast_cotangent_is_copied(driver, shape):
    logits, targets, _ = random_case((3, 2, 37), "float16")
    cotangent = View(random_case((*shape, 1), "float32")[2], shape=(3, 2))
    assert check(driver, logits, targets, cotangent).copies == ["float32"]


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (0, 0), (3, 0)])
def test_empty_arrays_dispatch_no_kernel(driver, shape):
    targets, cotangent = np.zeros(shape[:-1], np.int32), np.ones(shape[:-1], np.float32)
    run = evaluate(driver, encode(np.zeros(shape), "float16"), targets, cotangent)
    np.testing.assert_array_equal(run.loss, np.full(shape[:-1], np.nan))
    assert run.dispatches == []


@both_modes
@pytest.mark.parametrize("size", [4096, 50257])
@pytest.mark.parametrize(
    "options, copies_alive",
    [({}, 2), ({"loss_first": True}, 1), ({"loss_first": True, "keep_logits": True}, 2)],
    ids=["together", "loss first", "loss first with the logits kept"],
)
def test_the_gradient_takes_the_logits_buffer_only_once_nothing_needs_it(
    driver, jit, size, options, copies_alive
):
    case = random_case((8, size), "bfloat16")
    run = check(driver, *case, jit=jit, **options)
    assert run.donated == (copies_alive == 1)
    assert run.peak_bytes / case[0].nbytes == pytest.approx(copies_alive, abs=0.01)


def test_gradient_goes_into_the_contiguous_copy(driver):
    logits, targets, cotangent = random_case((8, 4096), "float32")
    inputs = as_view(logits, "transposed"), targets, cotangent
    run = check(driver, *inputs, loss_first=True, keep_logits=True)
    assert run.peak_bytes / logits.nbytes == pytest.approx(2, abs=0.01)


FAULTS = {
    "temporary not kept": ("metal::get_command_encoder(s).add_temporary(x_copy);", "", "freed"),
    "gradient is a temporary": (
        "contiguous_copy_gpu(inputs[0], s)",
        "ensure_row_contiguous(inputs[0], s)",
        "has no fence",
    ),
    "wrong buffer index": ("(axis_size, index)", "(axis_size, index + 1)", "takes buffers"),
    "output set as an input": ("set_output_array(out", "set_input_array(out", "as its outputs"),
    "wrong kernel name": ('name + "_"', 'name + "-"', "has no kernel"),
}


def planted(old, new):
    assert old in HOST_CODE
    return HOST_CODE.replace(old, new)


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("name", FAULTS)
def test_the_fake_device_catches_a_fault_planted_in_the_host_code(name):
    old, new, message = FAULTS[name]
    logits, targets, cotangent = random_case((3, 37), "float32")
    with pytest.raises(Fault, match=message):
        evaluate(build_driver(planted(old, new)), as_view(logits, "strided"), targets, cotangent)


@pytest.mark.slow
@pytest.mark.parametrize("version", [BASE_VERSION, LATER_VERSION])
def test_the_host_code_compiles_for_a_mac(version):
    assert b"15CrossEntropyVJP8eval_gpu" in build_for_mac(version=version).read_bytes()


@pytest.mark.slow
def test_the_getter_that_the_host_code_calls_is_in_the_later_library():
    # A mangled name holds the parameter types.
    pattern = rb"__ZN3mlx4core24get_cross_entropy_kernel\w+"
    library = unpacked("mlx-metal", LATER_VERSION) / "lib/libmlx.dylib"
    (ours,) = set(re.findall(pattern, build_for_mac(version=LATER_VERSION).read_bytes()))
    assert ours in re.findall(pattern, library.read_bytes())


@pytest.mark.slow
def test_mac_build_rejects_what_metal_cpp_lacks():
    with pytest.raises(CompileError, match="no member named 'maxThreads'"):
        build_for_mac(planted("maxTotalThreadsPerThreadgroup", "maxThreads"))
