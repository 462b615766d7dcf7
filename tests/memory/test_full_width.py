"""The figures of docs/memory.md: the full-width ResNet-18 at 32×32 and batch 128."""

import sys

import pytest

from train.config_files import load_config
from train.planning import plan

needs_extra = pytest.mark.skipif(sys.platform != "linux", reason="the target extra runs on Linux")
# The lowest H100 plan known for an ordinary ResNet-18. This project's own takes more.
ORDINARY_BYTES = 614e6


def temporaries(name, *overrides, target="h100"):
    return plan(load_config(name, list(overrides)), target).temp_bytes


@needs_extra
@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("cifar10-similarity", 1.25), ("cifar10-lean", 0.5)])
def test_similarity_beside_the_ordinary_network(name, share):
    assert temporaries(name) <= share * min(ORDINARY_BYTES, temporaries("cifar10-ordinary"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("cifar10-ordinary", None),
        pytest.param("cifar10-ordinary", "h100", marks=[needs_extra, pytest.mark.slow]),
        pytest.param("cifar10-similarity", None, marks=pytest.mark.slow),
        pytest.param("cifar10-similarity", "h100", marks=[needs_extra, pytest.mark.slow]),
    ],
)
@pytest.mark.slow
def test_int8_lowers_the_plan(name, target):
    assert temporaries(name, target=target) >= 1.5 * temporaries(name, "model.compress=int8", target=target)
