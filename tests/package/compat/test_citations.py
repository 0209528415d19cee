"""Each trick in mlx_xent/compat/ cites the test that notices if MLX changes, which must exist."""

import re

from tests.wheels import ROOT


def find_in_python_files(pattern, folder):
    return {name for path in folder.rglob("*.py") for name in re.findall(pattern, path.read_text())}


def test_every_test_that_compat_cites_exists():
    cited = find_in_python_files(r"\btest_\w+", ROOT / "mlx_xent" / "compat")
    defined = find_in_python_files(r"(?m)^def (test_\w+)\(", ROOT / "tests")
    assert cited
    assert sorted(cited - defined) == []
