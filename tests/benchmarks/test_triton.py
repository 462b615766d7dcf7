import importlib.util
import os
import pathlib
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("triton", "torch"))), reason="needs the peers' extras")
def test_the_triton_peer_without_a_gpu():
    environment = os.environ | {
        "TRITON_INTERPRET": "1",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(HERE.parents[1]),
    }
    run = subprocess.run([sys.executable, HERE / "triton_checks.py"], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
