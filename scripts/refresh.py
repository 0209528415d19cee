#!/usr/bin/env python3
"""Write the files in src/ into the patches that add them to MLX.

To give a new file a patch, end that patch with these two lines and run this:

    diff --git a/PATH b/PATH
    new file mode 100644
"""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SRC = ROOT / "src"

# A new file's section runs to the next section or to the end of the patch.
NEW_FILE = re.compile(r"^(diff --git a/(\S+) .*\nnew file mode \d+\n)(?:(?!diff ).*\n)*", re.M)


def section(match: re.Match[str]) -> str:
    header, path = match.groups()
    text = (SRC / path).read_text("utf-8")
    if not text.endswith("\n"):
        sys.exit(f"src/{path} must end with a newline.")
    lines = [f"+{line}\n" for line in text[:-1].split("\n")]
    return f"{header}--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(lines)


def sources() -> set[str]:
    """The paths under src/, without caches and hidden files."""
    paths = (path.relative_to(SRC) for path in SRC.rglob("*") if path.is_file())
    return {
        path.as_posix()
        for path in paths
        if not any(part.startswith(".") or part == "__pycache__" for part in path.parts)
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail if they differ")
    check = parser.parse_args().check

    patches = {path: path.read_text("utf-8") for path in sorted(ROOT.glob("patches/*.patch"))}
    added = {match[2] for text in patches.values() for match in NEW_FILE.finditer(text)}
    if missing := added - sources():
        sys.exit(f"Added by a patch but not in src/: {', '.join(sorted(missing))}")
    if unused := sources() - added:
        sys.exit(f"In src/ but added by no patch (see --help): {', '.join(sorted(unused))}")

    fresh = {path: NEW_FILE.sub(section, text) for path, text in patches.items()}
    stale = [path for path in patches if fresh[path] != patches[path]]
    if check and stale:
        names = ", ".join(path.name for path in stale)
        sys.exit(f"src/ differs from {names}. Run scripts/refresh.py.")
    for path in stale:
        path.write_text(fresh[path], "utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
