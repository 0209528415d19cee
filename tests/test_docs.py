"""The docs' examples run, their links lead somewhere, and their tables match the data."""

import ast
import inspect
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mlx_xent
from benchmarks import tables
from tests.package.support import tiny_lm
from tests.wheels import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run(command, folder):
    """With this Python and this checkout. A warning of ours is an error."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "PYTHONWARNINGS": "error:mlx_xent"}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pages_with("python")
def test_the_python_examples_of_each_page_run(page, tmp_path):
    run([sys.executable, "-c", "\n".join(blocks(page, "python"))], tmp_path)


@pages_with("py")
def test_the_signatures_in_the_docs_are_those_of_the_code(page):
    for name, shown in re.findall(r"([\w.]+)\((.*?)\)", "".join(blocks(page, "py")), re.S):
        signature = inspect.signature(operator.attrgetter(name)(mlx_xent))
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        arguments = ast.parse(f"def f({shown}): ...").body[0].args
        assert f"({ast.unparse(arguments)})" == str(inspect.Signature(bare))


@pytest.mark.slow
def test_the_fine_tuning_guide_runs_and_prints_what_it_shows(tmp_path):
    """With a tiny model in place of the real one. ci/install.sh tests the installing."""
    page = ROOT / "docs" / "finetune.md"
    tiny = tiny_lm.save(tmp_path / "tiny", "llama", num_hidden_layers=4)
    (make_data,) = blocks(page, "python")
    script = "".join(block for block in blocks(page, "sh") if "pip install" not in block)
    for shown, used in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", f"'{tiny}'"),
        ("python make_data.py", f"python - <<'END'\n{make_data}END"),
        ("k=24", "k=2"),  # The tiny model has a token for each character.
        # The tiny model's logits would fit in a chunk of the default size.
        ("mlx_xent run -m", "mlx_xent run --max-logit-bytes 64K -m"),
    ]:
        assert script.count(shown) == 1
        script = script.replace(shown, used)
    result = run(["bash", "-ec", script], tmp_path)

    for line in re.findall(r"^mlx_xent: \D*?(?=[\d\n])", "".join(blocks(page, "text")), re.M):
        assert line in result.stderr
    assert "\nOK\n" in result.stdout and "Generation: " in result.stdout
    without_colors = re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
    losses = [float(x) for x in re.findall(r"val (\d+\.\d+)", without_colors)]
    ours, stock = losses[:2], losses[2:]
    assert ours[1] < ours[0] and ours == pytest.approx(stock, abs=2e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_each_page_lead_to_a_file_and_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], anchor


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_in_the_docs_match_the_benchmark_data(page):
    text = page.read_text()
    assert "<!-- table" in text
    assert text == tables.filled(text), "run python -m benchmarks.tables"


def test_the_guide_names_only_files_and_definitions_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    package = ROOT / "mlx_xent"
    for path in re.findall(r"`([\w/]+(?:\.py|\.h|/))`", text):
        folders = package, ROOT / "tests", ROOT / "benchmarks"
        assert (ROOT / path).exists() or any(any(x.rglob(path)) for x in folders), path
    for name, path in re.findall(r"`(\w+)`, in `([\w/]+\.py)`", text):
        assert re.search(rf"\b{name}\b", (package / path).read_text()), (name, path)


def test_the_package_names_only_files_that_exist():
    package = ROOT / "mlx_xent"
    for source in package.rglob("*.py"):
        for path in re.findall(r"\b(?:\w+/)*\w+\.py\b", source.read_text()):
            assert any(package.rglob(path)) or (ROOT / path).exists(), (source.name, path)
