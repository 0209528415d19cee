"""Reads our own text out of patches/, for tests that compile or run it."""

import re

from tests.wheels import ROOT

PATCHES = sorted((ROOT / "patches").glob("*.patch"))


def added_lines(path, patches=PATCHES):
    """The lines that the series, or some of its patches, add to a file of MLX."""
    lines = []
    for patch in patches:
        for section in re.split(r"^(?=diff --git )", patch.read_text("utf-8"), flags=re.M):
            if section.startswith(f"diff --git a/{path} "):
                hunks = section[section.index("\n@@") :]
                lines += re.findall(r"^\+(.*\n)", hunks, flags=re.M)
    if not lines:
        raise LookupError(f"The series adds nothing to {path}.")
    return "".join(lines)
