"""Runs the series' eval_gpu in a driver process, and its dispatches in the simulator."""

import subprocess
from dataclasses import dataclass, field

import numpy as np

from tests.kernels.launch import HEADER, METAL_FILE
from tests.kernels.reference import dtype_of
from tests.simulator import UTILS, Fault, allocate, compile_library

# These match take_view in driver.cpp.
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "offset": lambda x: x[1:],
    "strided": lambda x: x[..., ::2],
    "reversed": lambda x: x[::-1],
}


class View:
    """An input that MLX makes from `base` by one of VIEWS, or by broadcasting it to `shape`."""

    def __init__(self, base, name="whole", shape=None):
        self.base, self.name = base, name
        self.array = VIEWS[name](base) if shape is None else np.broadcast_to(base, shape)

    def words(self):
        base, array = self.base, self.array
        data = to_word(base.tobytes())
        return [dtype_of(base), base.ndim, *base.shape, data, self.name, array.ndim, *array.shape]


def to_word(data):
    return "x" + data.hex()


def from_word(word):
    return bytes.fromhex(word[1:])


@dataclass
class Run:
    """What the host code did. Each `on_` method handles one kind of line from the driver."""

    version: str
    thread_limit: int
    inputs: list
    sources: dict = field(default_factory=dict)  # by JIT library
    copies: list = field(default_factory=list)  # the dtype of each
    dispatches: list = field(default_factory=list)  # (kernel, threadgroups, threads)
    pipelines: dict = field(default_factory=dict)
    bindings: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)
    memory: dict = field(default_factory=dict)

    def on_fallback(self, cpu, gpu):
        self.uses_fallback = {"cpu": cpu == "1", "gpu": gpu == "1"}

    def on_copy(self, dtype):
        self.copies.append(dtype)

    def on_library(self, name, source):
        self.sources[name] = from_word(source).decode()

    def on_pipeline(self, name, library):
        source = METAL_FILE if library == "mlx.metallib" else self.sources[library]
        kernels = compile_library(source, self.version)
        if name not in kernels:
            raise Fault(f"{library} has no kernel {name}")
        self.pipelines[name] = kernels[name]
        return [self.thread_limit]

    def on_bind(self, index, is_output, address, offset, item_size, data):
        # A buffer that is bound twice must be one array. Metal's buffers begin aligned.
        if address not in self.memory:
            values = np.frombuffer(from_word(data), f"u{item_size}")
            self.memory[address] = allocate(values.shape, values.dtype, int(offset) % 16)
            self.memory[address][:] = values
        self.bindings[int(index)] = self.memory[address]
        if is_output == "1":
            self.outputs.append(int(index))

    def on_dispatch(self, name, *sizes):
        groups, threads = tuple(map(int, sizes[:3])), tuple(map(int, sizes[3:]))
        kernel, limit = self.pipelines[name], self.thread_limit
        if 0 in groups or np.prod(threads) > limit:
            raise Fault(f"{name}: {groups} threadgroups of {threads}, with a limit of {limit}")
        # MLX places its barriers and fences by which arrays are set as outputs.
        if self.outputs != sorted(p.index for p in kernel.buffers if p.writable):
            raise Fault(f"{name}: buffers {self.outputs} are set as its outputs")
        # A dispatch that is one of several leaves rows to the next.
        partial = groups[0] < self.bindings[1].size
        kernel(self.bindings, np.multiply(groups, threads).tolist(), threads, initialized=partial)
        self.dispatches.append((name, groups, threads))
        reply = [to_word(self.bindings[index].tobytes()) for index in self.outputs]
        self.bindings, self.outputs, self.memory = {}, [], {}
        return reply

    def on_result(self, loss, gradient, donated, peak):
        logits, targets, _ = self.inputs
        self.loss = np.frombuffer(from_word(loss), np.float32).reshape(targets.shape)
        self.gradient = np.frombuffer(from_word(gradient), logits.dtype).reshape(logits.shape)
        self.donated, self.peak_bytes = donated == "1", int(peak)


def evaluate(driver, *inputs, jit=False, loss_first=False, keep_logits=False, limit=1024):
    """Evaluates the loss and gradient for logits, targets and a cotangent.

    `loss_first` evaluates the loss and synchronizes before the gradient. `keep_logits` holds on
    to them, as a caller's variable does. `limit` is a pipeline's thread limit.
    """
    views = [x if isinstance(x, View) else View(x) for x in inputs]
    run = Run(driver.version, limit, [view.array for view in views])
    request = [int(jit), int(loss_first), int(keep_logits)]
    request += [to_word(UTILS.encode()), to_word(HEADER.encode())]
    request += [word for view in views for word in view.words()]

    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([driver.path], text=True, **pipes) as process:
        print(*request, file=process.stdin, flush=True)
        for line in process.stdout:
            event, *words = line.split()
            if reply := getattr(run, f"on_{event}")(*words):
                print(*reply, file=process.stdin, flush=True)
        errors = process.stderr.read()
    if process.returncode != 0:
        raise Fault(f"the driver ended with status {process.returncode}: {errors}")
    return run
