import functools
import sys
import threading

import mlx.core as mx
import pytest

import mlx_xent
from mlx_xent import backends
from mlx_xent.accounting import observer
from mlx_xent.backends.gpu import GPU
from mlx_xent.hooks import table

HAS_GPU = mx.is_available(mx.gpu)
REAL = ["composed", "cpu", *(["gpu"] if HAS_GPU else [])]
# Where there is a GPU, it runs the kernels itself.
EVERY = [*REAL, *([] if HAS_GPU else ["simulator"])]
UNAWARE_OF_MLX = sys.stdlib_module_names | {
    *("_pytest", "huggingface_hub", "matplotlib", "numpy", "rich", "sympy", "torch", "transformers")
}


# For a test whose kernels take seconds to compile for the simulator, where others check them too.
slow_in_the_simulator = pytest.mark.parametrize(
    "backend",
    [pytest.param(x, marks=pytest.mark.slow) if x == "simulator" else x for x in EVERY],
    indirect=True,
)


def backends_and_seeds(seeds, simulated):
    """Parametrizes `backend` and `seed`. A pair tells how many seeds run by default, and in all.

    The simulator takes fewer, since it compiles new kernels for nearly every one.
    """
    cases = []
    for name in EVERY:
        default, total = simulated if name == "simulator" else seeds
        cases += [(name, seed) for seed in range(default)]
        cases += [pytest.param(name, n, marks=pytest.mark.slow) for n in range(default, total)]
    return pytest.mark.parametrize(("backend", "seed"), cases, indirect=["backend"])


class SysWithFewerModules:
    def __getattr__(self, name):
        return getattr(sys, name)

    @property
    def modules(self):
        modules = list(sys.modules.items())
        return {k: module for k, module in modules if k.partition(".")[0] not in UNAWARE_OF_MLX}


@pytest.fixture(autouse=True)
def fewer_modules(monkeypatch):
    """`enable()` and `disable()` search every module, which takes longer than most tests do."""
    monkeypatch.setattr(table, "sys", SysWithFewerModules())


@pytest.fixture
def hooked_compiled_calls():
    """For a test that needs the hook on calling a compiled function, such as a step or a cap."""
    if sys.version_info < (3, 12) and mx.__version__.startswith("0.32.2"):
        pytest.skip("here Python calls a compiled function past its __call__")


@pytest.fixture
def alone(monkeypatch):
    """An earlier test may have left a thread, beside which a step's changes are not undone."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


@pytest.fixture(autouse=True)
def seed():
    """Also clears the tracer that a failed `mx.compile` can leave in the random state."""
    mx.random.seed(0)


@pytest.fixture(autouse=True)
def forget_warnings():
    """Stored logits are reported only once for each model class, and for each calling line."""
    mlx_xent.lm.model_logits._warned.clear()
    observer._warned.clear()


@functools.cache
def simulated_metal():
    from tests.simulator import metal_kernel

    return GPU("metal", metal_kernel)


def use(name, monkeypatch):
    monkeypatch.delenv("MLX_XENT_BACKEND", raising=False)
    expected = name
    if name == "composed":
        monkeypatch.setenv("MLX_XENT_BACKEND", "composed")
    elif name == "simulator":
        monkeypatch.setattr(backends, "_load_tuned", lambda on_gpu: simulated_metal())
        expected = "metal"
    elif name == "gpu":
        expected = "metal" if mx.metal.is_available() else "cuda"
    with mx.stream(mx.gpu if name == "gpu" else mx.cpu):
        assert mlx_xent.backend() == expected
        yield name


@pytest.fixture(params=EVERY)
def backend(request, monkeypatch):
    """Each back end in turn, with the Metal source in the simulator if there is no GPU."""
    yield from use(request.param, monkeypatch)


@pytest.fixture(params=REAL)
def lazy_backend(request, monkeypatch):
    """The back ends that can be traced. The simulator evaluates as it goes."""
    yield from use(request.param, monkeypatch)


@pytest.fixture(params=REAL[1:])
def tuned(request, monkeypatch):
    yield from use(request.param, monkeypatch)


@pytest.fixture(params=EVERY[2:])
def kernels(request, monkeypatch):
    """The GPU kernels, on the GPU or in the simulator."""
    yield from use(request.param, monkeypatch)
