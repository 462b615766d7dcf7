"""What importing does, and which way imports run."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import memconv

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


# A part may import itself and those before it.
BELOW = ["_names", "_checks", "_window", "_hints", "_patches", "_jaxprs", "_fingerprints", "_closures", "_linearity"]
CORE = ["_state", "_sharding", "_chunking", "_contraction", "_reductions", "_pooling", "symmetry", "policies", "_ops"]
ABOVE = ["memory", "initializers", "_layers", "nnx", "linen", "models", "shapelets"]
ORDER = ["pallas_kernels", *(f"memconv.{name}" for name in BELOW + CORE + ABOVE), "train"]


def module_graph():
    """Each module with the project's modules that it imports, at its top or in a function."""
    paths = [path for package in ("memconv", "pallas_kernels", "train") for path in (ROOT / package).rglob("*.py")]
    names = {".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in paths}
    graph = {name: set() for name in names}
    for name, path in names.items():
        package = ".".join(path.relative_to(ROOT).parent.parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names} & names.keys()
            elif isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                members = (f"{source}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in names else source for member in members} & names.keys()
    return graph


def test_imports_run_one_way():
    def rank(name):
        if name == "memconv":  # It gathers the parts that need JAX alone.
            return ORDER.index("memconv.initializers")
        (place,) = (i for i, part in enumerate(ORDER) if f"{name}.".startswith(f"{part}."))
        return place

    graph = module_graph()
    assert [(name, used) for name in graph for used in graph[name] if rank(used) > rank(name)] == []
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    assert "flax" not in {name.partition(".")[0] for name in imports("pallas_kernels")}


def test_no_back_end_knows_another():
    def back_end(name):
        return name.partition(".backends.")[2].partition(".")[0]

    pairs = {(back_end(name), back_end(used)) for name, uses in module_graph().items() for used in uses}
    assert {(a, b) for a, b in pairs if a and b and a != b} == set()


def test_only_documented_names_show():
    program = "import memconv; print(*(name for name in dir(memconv) if name[0] != '_'), memconv.__version__)"
    *names, version = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert set(names) == {*memconv.__all__, "memory"}
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)


def test_private_imports_are_the_known_ones():
    names = imports("memconv") | imports("pallas_kernels") | imports("train")
    assert {name for name in names if "._src" in name} == {"jax._src.config"}
