import platform
import sys

import numpy as np
import pytest

from tests.simulator import CompileError, Fault, allocate, compile_library
from tests.simulator.library import build_runtime

THREADGROUP = "threadgroup_barrier(mem_flags::mem_threadgroup);"
DEVICE = "threadgroup_barrier(mem_flags::mem_device);"

FAULTS = {
    "two_writers": ("y[i / 2] = 0;", r"race: write of y\[0\]"),
    "read_after_write": ("y[i] = 0; y[i] += y[i - t];", r"race: read of y\[0\]"),
    "write_after_reads": (
        f"s[t] = 0; {THREADGROUP} y[i] = s[63]; if (t == 63) s[63] = 1;",
        r"race: write of s\[63\], which another thread reads",
    ),
    "wrong_flags": (f"s[t] = 0; {DEVICE} y[i] = s[63 - t];", "race: read of s"),
    "across_threadgroups": (f"y[i] = 0; {DEVICE} y[i] += y[t];", "race.*threadgroup 1,"),
    "past_the_end": ("y[i] = x[i + 1];", "read at byte 512 of x"),
    "before_the_start": ("y[int(i) - 1] = 0;", "write at byte -4 of y"),
    "past_threadgroup_memory": ("(s + 1)[t] = 0;", "write at byte 256 of s"),
    "past_thread_array": ("float v[4] = {}; y[i] = v[t];", "index 4 of an array"),
    "write_to_input": ("const_cast<device float*>(x)[i] = 0;", "read-only"),
    "misaligned": ("y[i] = ((const device float4*)(x + 1))[0].x;", "misaligned"),
    "barrier_skipped": (f"if (t < 32) {DEVICE}", "divergent barrier"),
    "two_barriers": (f"if (t < 32) {DEVICE}\n else {DEVICE}", "divergent barrier"),
    "two_reductions": ("y[i] = t % 2 ? simd_sum(1.0f) : simd_max(1.0f);", "divergent SIMD"),
    "inactive_lane": ("y[i] = t == 7 ? 0.0f : simd_shuffle_xor(x[i], 4);", "lane 7, which is"),
    "stale_threadgroup_memory": ("if (i == t) s[t] = 0; y[i] = s[t];", "unwritten memory"),
    "output_read_first": ("y[i] += 1;", r"unwritten memory: read of y\[0\]"),
    "output_skipped": ("if (i != 77) y[i] = 0;", r"unwritten output: y\[77\]"),
    "too_much_memory": ("threadgroup float big[8192]; big[t] = 0;", "32768 bytes"),
}

X = np.arange(128, dtype=np.float32)
VALID = {
    "exchange": (f"s[t] = x[i]; {THREADGROUP} y[i] = s[63 - t];", X.reshape(2, 64)[:, ::-1]),
    "sum": ("y[i] = simd_sum(x[i]);", X.reshape(4, 32).sum(axis=1).repeat(32)),
    "sum_of_active_lanes": (
        "y[i] = 0; if (t > 2) return; y[i] = simd_sum(1.0f);",
        3 * (X % 64 < 3),
    ),
    "shuffle": ("y[i] = simd_shuffle_xor(x[i], 5);", np.arange(128) ^ 5),
    "any": ("y[i] = simd_any(i == 40);", X // 32 == 1),
    "simd_max_keeps_nan": ("y[i] = isnan(simd_max(i == 5 ? NAN : x[i]));", X < 32),
    "bare_max_keeps_nan": ("y[i] = isnan(max(NAN, x[i])) && isnan(max(x[i], NAN));", X >= 0),
    "bare_min_keeps_nan": ("y[i] = isnan(min(NAN, x[i])) && isnan(min(x[i], NAN));", X >= 0),
    "precise_max_drops_nan": ("y[i] = precise::max(NAN, x[i]) + precise::min(x[i], NAN);", 2 * X),
    "fast_log_of_zero_is_poison": ("y[i] = fast::log(-x[i]) > 1e20f;", X >= 0),
    "bfloat_ties_to_even": ("y[i] = bfloat(256 + x[i]);", 256 + 2 * np.rint(X / 2)),
    "half_ties_to_even": ("y[i] = half(2048 + x[i]);", 2048 + 2 * np.rint(X / 2)),
}


def library(bodies):
    source = "#include <metal_stdlib>\nusing namespace metal;\n"
    for name, (body, _) in bodies.items():
        source += f"""
            [[kernel]] void {name}(
                const device float* x,
                device float* y,
                uint i [[thread_position_in_grid]],
                uint t [[thread_index_in_threadgroup]]) {{
              threadgroup float s[64];
              {body}
            }}"""
    return compile_library(source, warnings=False)


def run(name):
    x, y = allocate(128, np.float32), allocate(128, np.float32)
    x[:] = X
    library(FAULTS | VALID)[name]([x, y], (128, 1, 1), (64, 1, 1))
    return y


@pytest.mark.parametrize("name", FAULTS)
def test_the_runtime_reports_each_kind_of_undefined_behaviour(name):
    with pytest.raises(Fault, match=FAULTS[name][1]):
        run(name)


@pytest.mark.parametrize("name", VALID)
def test_the_runtime_gives_metals_result_for_each_valid_kernel(name):
    np.testing.assert_array_equal(run(name), VALID[name][1].ravel())


def test_a_launch_with_wrong_buffers_or_too_many_threads_is_refused():
    kernel = library(FAULTS | VALID)["sum"]
    with pytest.raises(Fault, match=r"takes buffers \[0, 1\] but got \[0, 2\]"):
        kernel({0: X, 2: X.copy()}, (128, 1, 1), (64, 1, 1))
    with pytest.raises(Fault, match="cannot launch"):
        kernel([X, X.copy()], (2048, 1, 1), (2048, 1, 1))


def test_a_metal_function_that_is_not_modelled_fails_to_compile():
    with pytest.raises(CompileError, match="does not model.*simd_shuffle"):
        library({"shuffle": ("y[i] = simd_shuffle(x[i], 0);", None)})


def test_the_runtime_links_for_a_mac_without_the_sdk(monkeypatch, tmp_path):
    """Only with a target named does zig take its own stubs, and so also off a Mac."""
    with monkeypatch.context() as mac:
        mac.setattr(sys, "platform", "darwin")
        mac.setattr(platform, "machine", lambda: "arm64")
        build_runtime(tmp_path / "runtime.so")
    # Mach-O, for arm64.
    assert (tmp_path / "runtime.so").read_bytes()[:8] == bytes.fromhex("cffaedfe 0c000001")


def test_a_kernel_gets_its_buffers_and_positions_in_a_ragged_grid():
    source = """
        #include <metal_stdlib>
        [[kernel]] void positions(
            device uint* out [[buffer(3)]],
            constant uint& width,
            uint2 p [[thread_position_in_grid]],
            uint3 group [[threadgroup_position_in_grid]],
            uint3 groups [[threadgroups_per_grid]],
            ushort2 size [[threads_per_threadgroup]],
            uint lane [[thread_index_in_simdgroup]],
            uint simd [[simdgroup_index_in_threadgroup]],
            uint simds [[simdgroups_per_threadgroup]]) {
          uint values[] = {group.x, group.y, groups.x, size.x, lane, simd, simds};
          for (uint i = 0; i < 7; i++) {
            out[(p.y * width + p.x) * 7 + i] = values[i];
          }
        }"""
    out = np.empty((4, 50, 7), np.uint32)
    arrays = {0: np.array(50, np.uint32), 3: out}
    compile_library(source)["positions"](arrays, (50, 4, 1), (40, 2, 1))
    y, x = np.mgrid[:4, :50]
    width = np.where(x < 40, 40, 10)
    index = y % 2 * width + x % 40
    expected = [x // 40, y // 2, 0 * x + 2, width, index % 32, index // 32, -(-2 * width // 32)]
    np.testing.assert_array_equal(out, np.stack(expected, axis=-1))
