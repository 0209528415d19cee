"""The series' eval_gpu and kernel getters, run against the wheel's library and a fake device."""

import sys

import numpy as np
import pytest

from tests.kernels.launch import jit_library
from tests.kernels.reference import DTYPES, assert_matches, encode, random_case
from tests.series.host import View, evaluate
from tests.series.host.build import CXX, HOST_CODE, build_driver, build_for_mac
from tests.simulator import CompileError, Fault

both_modes = pytest.mark.parametrize("jit", [False, True], ids=["nojit", "jit"])
both_variants = pytest.mark.parametrize("size", [37, 4099], ids=["block", "looped"])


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


def test_only_the_cpu_falls_back(driver):
    run = check(driver, *random_case((2, 5), "float32"))
    assert run.uses_fallback == {"cpu": True, "gpu": False}


@both_modes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "size, variant", [(1, "block"), (255, "block"), (4096, "block"), (4097, "looped")]
)
def test_kernels_and_grids(driver, jit, dtype, size, variant):
    run = check(driver, *random_case((8, size), dtype), jit=jit)
    functions = ["cross_entropy", "cross_entropy_vjp"]
    expected = [(f"{variant}_{function}_{dtype}", (1, 8, 1)) for function in functions]
    assert [dispatch[:2] for dispatch in run.dispatches] == expected
    assert run.copies == []
    # Libraries are cached by name, so each function and dtype needs its own.
    assert run.sources == {f"{f}_{dtype}": jit_library(f, dtype) for f in functions if jit}


@both_modes
@pytest.mark.parametrize(
    "size, limits, variant",
    [
        (4096, (896, 896), "block"),
        (4096, (128, 1024), "looped"),
        (4096, (32, 32), "looped"),
        (50257, (896, 896), "looped"),
        (50257, (1024, 100), "looped"),
    ],
)
def test_thread_limits(driver, jit, size, limits, variant):
    run = check(driver, *random_case((2, size), "bfloat16"), jit=jit, limits=limits)
    assert [name.split("_")[0] for name, _, _ in run.dispatches] == [variant] * 2
    assert all(threads[0] % 32 == 0 for _, _, threads in run.dispatches)


@pytest.mark.parametrize("rows, groups", [((), (1, 1, 1)), ((3, 1, 5, 2), (1, 15, 2))])
def test_leading_axes(driver, rows, groups):
    run = check(driver, *random_case((*rows, 37), "float32"))
    assert [dispatch[1] for dispatch in run.dispatches] == [groups] * 2


@both_variants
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


@both_variants
@pytest.mark.parametrize("loss_first", [False, True])
def test_inputs_that_begin_inside_their_buffers(driver, size, loss_first):
    inputs = [as_view(x, "offset") for x in random_case((3, size), "bfloat16")]
    run = check(driver, *inputs, loss_first=loss_first)
    assert run.copies == [] and run.donated == loss_first


def test_broadcast_logits_and_targets(driver):
    logits, targets, cotangent = random_case((3, 37), "float32")
    inputs = View(logits[0], shape=(3, 37)), View(targets[:1], shape=(3,)), cotangent
    assert not check(driver, *inputs, loss_first=True).donated


@pytest.mark.parametrize("shape, copies", [((), []), ((2,), ["float32"]), ((3, 1), ["float32"])])
def test_broadcast_cotangent_is_copied_unless_a_scalar(driver, shape, copies):
    logits, targets, _ = random_case((3, 2, 37), "float16")
    cotangent = View(random_case((*shape, 1), "float32")[2], shape=(3, 2))
    assert check(driver, logits, targets, cotangent).copies == copies


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (0, 0), (3, 0)])
def test_empty_arrays(driver, shape):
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
def test_donation_and_peak_memory(driver, jit, size, options, copies_alive):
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
    "wrong buffer index": ("(axis_size, 3)", "(axis_size, 4)", "takes buffers"),
    "output set as an input": ("set_output_array(grad", "set_input_array(grad", "as its outputs"),
    "wrong kernel name": ('"block_"', '"block"', "has no kernel"),
}


def planted(old, new):
    assert old in HOST_CODE
    return HOST_CODE.replace(old, new)


@pytest.mark.slow
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_caught(name):
    old, new, message = FAULTS[name]
    logits, targets, cotangent = random_case((3, 37), "float32")
    with pytest.raises(Fault, match=message):
        evaluate(build_driver(planted(old, new)), as_view(logits, "strided"), targets, cotangent)


def test_compiles_for_a_mac():
    assert b"15CrossEntropyVJP8eval_gpu" in build_for_mac().read_bytes()


@pytest.mark.slow
def test_mac_build_rejects_what_metal_cpp_lacks():
    with pytest.raises(CompileError, match="no member named 'maxThreads'"):
        build_for_mac(planted("maxTotalThreadsPerThreadgroup", "maxThreads"))
