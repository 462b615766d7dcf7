"""Arrays that a `flax.linen` layer reads and never learns."""

from typing import Any

import jax
from flax import linen

COLLECTION = "constants"


def held(module: linen.Module, name: str, tree: Any) -> Any:
    """`tree`, with its arrays stored in the module's `"constants"` collection at `init`, and read from it later."""

    def stored(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        label = f"{name}_{jax.tree_util.keystr(path, simple=True, separator='_')}"
        return jax.lax.stop_gradient(module.variable(COLLECTION, label, lambda: leaf).value)

    return jax.tree.map_with_path(stored, tree)
