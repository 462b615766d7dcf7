"""Do `x.T @ b` and `x @ c` keep x twice, where `b.T @ x` and `x @ c` keep it once? And can it be kept smaller?

Usage: python examples/kept_twice.py [h100|a100]
"""

import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import memconv

SIDE, LAYERS = 4096, 12

target = sys.argv[1] if sys.argv[1:] else None
a = b = c = jax.ShapeDtypeStruct((SIDE, 64), jnp.float32)


def stack_of(products: Callable[..., Array]) -> Callable[..., Array]:
    def loss(a: Array, b: Array, c: Array) -> Array:
        for _ in range(LAYERS):
            x = a @ c.T  # An activation. Arguments are alive anyway, so compressing one would save nothing.
            a = jnp.tanh(products(x, b, c))
        return a.sum()

    return loss


transposed = stack_of(lambda x, b, c: x.T @ b + x @ c)
untransposed = stack_of(lambda x, b, c: (b.T @ x).T + x @ c)
FORMS = {
    "Before: x.T @ b with x @ c": transposed,
    "Before: b.T @ x with x @ c": untransposed,
    "After: x.T @ b with x @ c, kept in int8": memconv.compress_residuals(transposed, jnp.int8),
}

plans = []
for title, loss in FORMS.items():
    kept = memconv.saved_residuals(loss, a, b, c, target=target)
    copies = [row for row in kept if row.nbytes >= SIDE * SIDE]
    print(title, f"Copies of each x without jit: {len(copies) // LAYERS}, in {copies[0].dtype}.", sep="\n")
    print(kept.summary(), end="\n\n")
    plans.append(kept.plan.temp_bytes)

extra = (plans[0] - plans[1]) / (LAYERS * SIDE * SIDE * 4)
print("Under jit, x.T", "costs a second copy of x." if extra > 0.5 else "costs no second copy: x is kept once.")
