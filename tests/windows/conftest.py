import os
import zipfile

import pytest
from wine import Wine


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    if "COORD_WINDOWS_ZIP" not in os.environ:
        pytest.exit("deploy/package-windows builds a zip, and runs these tests on it", 2)
    folder = tmp_path_factory.mktemp("zip") / "Program Files 程序"
    with zipfile.ZipFile(os.environ["COORD_WINDOWS_ZIP"]) as archive:
        archive.extractall(folder)
    (release,) = folder.iterdir()
    return release


@pytest.fixture(scope="session")
def booted(tmp_path_factory, unpacked):
    wine = Wine(tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("wine"), unpacked)
    try:
        wine.boot()
        yield wine
    finally:
        wine.shut_down()


@pytest.fixture
def wine(booted):
    yield booted
    booted.end_programs()


@pytest.fixture(autouse=True)
def own_keys(tmp_path, monkeypatch):
    """The Linux programs leave the user's settings alone."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
