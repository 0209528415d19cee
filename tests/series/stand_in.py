"""A stand-in for MLX's repository, and a copy of this project that is pinned to it."""

import json
import os
import shutil
import subprocess

from tests.wheels import BASE_VERSION, ROOT, unpacked

BASE = json.loads((ROOT / "tests/data/mlx_base.json").read_text())

# No configuration, so the scripts cannot lean on an identity, and no network.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
ENV.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1", GIT_ALLOW_PROTOCOL="file")
ENV.update(GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="user.useConfigOnly", GIT_CONFIG_VALUE_0="true")


def git(repo, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", "-C", repo, *identity, *args]
    return subprocess.check_output(command, env=ENV, encoding="utf-8").strip()


def commit_file(repo, path, text):
    (repo / path).write_text(text)
    git(repo, "add", path)
    git(repo, "commit", "--quiet", "-m", f"Write {path}")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def wheel_text(path, version=BASE_VERSION):
    if path.startswith("python/mlx/"):
        return (unpacked("mlx", version) / path.removeprefix("python/mlx/")).read_text("utf-8")
    return (unpacked("mlx-metal", version) / "include" / path).read_text("utf-8")


def base_text(path):
    """The real file where a wheel has it, and otherwise as many numbered lines."""
    if not BASE["files"][path]["in_wheel"]:
        return "".join(f"line {i + 1}\n" for i in range(BASE["files"][path]["lines"]))
    return wheel_text(path)


def make_remote(remote):
    """A repository whose branch is one commit past the base."""
    for path in BASE["files"]:
        (remote / path).parent.mkdir(parents=True, exist_ok=True)
        (remote / path).write_text(base_text(path), "utf-8")
    git(remote, "init", "--quiet")
    git(remote, "add", ".")
    git(remote, "commit", "--quiet", "-m", "Base")
    commit_file(remote, "later.txt", "later\n")


class Project:
    """The project as a fresh clone has it, with an empty submodule."""

    def __init__(self, root, remote):
        self.root, self.remote, self.mlx = root, remote, root / "mlx"
        self.base = git(remote, "rev-parse", "HEAD~")
        self.env = dict(ENV)
        for folder in ["ci", "patches", "scripts", "src"]:
            shutil.copytree(ROOT / folder, root / folder)
        shutil.copy(ROOT / "pyproject.toml", root)
        self.mlx.mkdir()
        git(root, "init", "--quiet")
        self.set_url(remote.as_uri())
        form = "--format=%(objectname) %(path)"
        (root / "patches/base").write_text(
            f"{self.base}\n{git(remote, 'ls-tree', '-r', form, self.base)}\n"
        )

    def set_url(self, url):
        git(self.root, "config", "--file", ".gitmodules", "submodule.mlx.url", url)

    def clone(self):
        """A user's own checkout of MLX, on a branch at the base."""
        folder = self.root.parent / "my mlx"
        git(self.root, "clone", "--quiet", self.remote, folder)
        git(folder, "checkout", "--quiet", "-b", "mine", self.base)
        return folder

    def run(self, script, *args, status=0):
        """Runs a script from the folder above the project, and returns its output."""
        result = subprocess.run(
            [self.root / script, *args],
            cwd=self.root.parent,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def refusal(self, repo, *args):
        """What apply.sh says when it fails, having changed nothing."""
        before = snapshot(repo)
        output = self.run("scripts/apply.sh", *args, repo, status=1)
        assert snapshot(repo) == before
        return output


def snapshot(repo):
    """All that a user could lose: the files, the index, HEAD and the branches."""
    files = {
        path.relative_to(repo): path.read_bytes()
        for path in repo.rglob("*")
        if path.is_file() and ".git" not in path.relative_to(repo).parts
    }
    head = (repo / ".git/HEAD").read_text()
    return files, git(repo, "ls-files", "--stage"), head, git(repo, "for-each-ref")
