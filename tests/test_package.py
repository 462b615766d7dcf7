"""What importing does, and which way imports run."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports(package):
    nodes = [node for path in (ROOT / package).rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def test_importing_loads_jax_only_and_starts_no_device():
    program = """
import sys, jax, memconv
assert not {"flax", "optax", "matplotlib", "rich", "sklearn", "train", "jax.experimental.pallas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a device has started.
print(len(jax.devices("cpu")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "3\n"


@pytest.mark.parametrize(
    ("package", "above"), [("pallas_kernels", {"memconv", "train", "flax"}), ("memconv", {"train"})]
)
def test_imports_run_one_way(package, above):
    assert not {name.partition(".")[0] for name in imports(package)} & above


def test_private_imports_are_the_known_ones():
    names = imports("memconv") | imports("pallas_kernels") | imports("train")
    assert {name for name in names if "._src" in name} == {"jax._src.config"}
