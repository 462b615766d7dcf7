import importlib.util
import os
import pathlib
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("jax_triton", "torch"))), reason="needs the peers' extras")
@pytest.mark.parametrize(("check", "interpret"), [("values", "1"), ("compiling", "0")])
def test_the_triton_peer_without_a_gpu(check, interpret):
    environment = os.environ | {
        "TRITON_INTERPRET": interpret,
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(HERE.parents[1]),
    }
    run = subprocess.run(
        [sys.executable, HERE / "triton_checks.py", check], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
