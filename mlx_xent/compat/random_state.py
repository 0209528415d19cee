"""Finds out whether a function draws from MLX's random state."""

import threading
from collections.abc import Callable

import mlx.core as mx

_of_this_thread = threading.local()


def random_key() -> mx.array:
    """Return an object that every draw on this thread replaces.

    A backward pass must not call a user's function again if that would draw other numbers. MLX
    does not count draws, but each one puts a new array object into `mx.random.state`.
    See `test_a_draw_replaces_the_random_key`.

    Looking at the state gives the thread a key. If MLX has to free that after the thread has been
    joined, it can abort the process. So a worker thread frees it as it ends.
    See `test_a_worker_thread_is_left_no_random_key`.
    """
    is_worker = threading.current_thread() is not threading.main_thread()
    if is_worker and not hasattr(_of_this_thread, "cleanup"):
        _of_this_thread.cleanup = _ThreadCleanup()
    return mx.random.state[0]  # type: ignore[index]


class _ThreadCleanup:
    """Calls `mx.clear_streams`, as MLX asks of a worker, when Python drops a thread's locals."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def __del__(self, current_thread: Callable[[], int] = threading.get_ident) -> None:
        # After a fork, or at exit, another thread drops them, and must keep its own streams.
        if current_thread() == self.thread:
            mx.clear_streams()
