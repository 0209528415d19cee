"""The lines that a command adds to the stderr of the program that it runs."""

import sys

from ..hooks import stats

PREFIX = "mlx_xent: "


def say(message: str) -> None:
    print(f"{PREFIX}{message}", file=sys.stderr)


def fail(message: str) -> int:
    """Say why the command cannot go on, and return its exit status, which is argparse's."""
    say(message)
    return 2


def heads_and_peak_memory(peak_bytes: int) -> str:
    """Return the closing line of a program that ran under `enable()`."""
    n_seen, n_chunked = stats.count_heads()
    noun = "head" if n_seen == 1 else "heads"
    return f"{n_seen} {noun} seen, {n_chunked} read by chunks; {peak_memory(peak_bytes)}"


def stock_peak_memory(peak_bytes: int) -> str:
    """Return the closing line of a program that ran with `--off`."""
    return f"off; {peak_memory(peak_bytes)}"


def peak_memory(peak_bytes: int) -> str:
    if peak_bytes >= 2**30:
        return f"peak memory {peak_bytes / 2**30:.2f} GiB."
    return f"peak memory {peak_bytes / 2**20:.1f} MiB."
