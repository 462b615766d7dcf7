"""The compression table of docs/memory.md. Usage: python -m benchmarks.memory.compression [CARD]"""

import sys
from typing import Any

import jax
import numpy as np

import memconv
from benchmarks.memory import networks

FORMATS = ("bfloat16", "float16", "int8")
SMALL = {
    "Transformer": networks.transformer(blocks=4, width=128, heads=4, length=128, batch=8, words=512),
    "LSTM": networks.recurrent(steps=200, width=128, batch=32, inputs=16),
    "U-Net": networks.unet(levels=2, width=16, side=32, batch=8),
}


def relative_error(got: Any, want: Any) -> float:
    """The norm of the difference of two pytrees, over the norm of `want`."""
    a, b = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float) for tree in (got, want))
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1))


def main(target: str | None = None) -> None:
    print("| Network | Plain |", " | ".join(f"`{name}`" for name in FORMATS), "|\n|---|---|---|---|---|")
    for name, network in SMALL.items():
        arguments, cells, exact = jax.jit(network.arguments)(), [], None
        for loss in (network.loss, *(memconv.compress_residuals(network.loss, dtype) for dtype in FORMATS)):
            step = jax.jit(jax.grad(loss))
            gradients, plan = step(*arguments), memconv.memory_report(step, *arguments, target=target)
            error = "" if exact is None else f", {relative_error(gradients, exact):.2%}"
            cells.append(f"{plan.temp_bytes / 1e6:.1f} MB{error}")
            exact = exact or gradients
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
