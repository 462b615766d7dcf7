import shutil

import pytest
from trainer.helpers import memconv, write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def unbroken(tiny):
    """A finished run of the tiny config on one device. Tests only read it."""
    assert memconv("train", tiny, "--out", tiny.parent / "run", "--devices", 1) == 0
    return tiny.parent / "run"


@pytest.fixture
def run(unbroken, tmp_path):
    """A copy of that run, to change."""
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and gives its message."""

    def refused(*words):
        capsys.readouterr()
        assert memconv(*words) == 1
        _, marker, message = capsys.readouterr().err.partition("memconv: ")
        assert marker
        return message

    return refused
