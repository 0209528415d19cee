import pytest

from tests.series.stand_in import Project, make_remote


@pytest.fixture(scope="session")
def remote(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    make_remote(folder)
    return folder


@pytest.fixture
def project(tmp_path, remote):
    return Project(tmp_path / "a project", remote)


@pytest.fixture(scope="session")
def applied(tmp_path_factory, remote):
    """A project with the series applied, for tests that only read it."""
    project = Project(tmp_path_factory.mktemp("applied") / "project", remote)
    project.run("scripts/apply.sh")
    return project
