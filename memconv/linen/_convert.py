"""Loading a Linen model's variables after its convolutions changed class."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen, traverse_util

# Linen names a layer after its class, behind the names of any transforms: CheckpointSimilarityConv_0.
_CONVERTED = re.compile(r"(Similarity|Custom)(?=Conv_\d+$)")


def from_conv(variables: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`variables`, with every array of a model that was `saved` while its layers were `flax.linen.Conv`.

    Linen names a layer after its class, so `Conv_0` becomes `SimilarityConv_0` or `CustomConv_0`. This follows those
    names. What `saved` lacks, such as `templates`, stays as it is in `variables`.

    Args:
        variables: the result of the converted model's `init`, or one of its collections.
        saved: the same part of the earlier model's variables.

    Raises:
        ValueError: if an array of `saved` has no place of its shape, or if a module has both converted and ordinary
            convolutions under automatic names, so that their numbers have shifted. Give those layers their earlier
            names, as in `name="Conv_1"`.

    >>> import jax
    >>> saved = {"Conv_0": {"kernel": jnp.ones((3, 1, 2))}}
    >>> fresh = {"SimilarityConv_0": {"kernel": jnp.zeros((3, 1, 2)), "templates": jnp.zeros((3, 1, 2, 1))}}
    >>> jax.tree.map(lambda array: array.sum().item(), from_conv(fresh, saved))
    {'SimilarityConv_0': {'kernel': 6.0, 'templates': 0.0}}
    """
    result = traverse_util.flatten_dict(variables)
    places: dict[tuple[str, ...], tuple[str, ...]] = {}
    for path in result:
        earlier = (*path[:-2], *(_CONVERTED.sub("", layer) for layer in path[-2:-1]), path[-1])
        if places.setdefault(earlier, path) != path:
            raise ValueError(
                f"{'/'.join(earlier)} could belong to {places[earlier][-2]} or to {path[-2]}. "
                'Give each convolution of that module its earlier name, as in name="Conv_1"'
            )
    for path, value in traverse_util.flatten_dict(saved).items():
        array, old = linen.meta.unbox(value), result.get(places.get(path))
        if old is None or jnp.shape(linen.meta.unbox(old)) != jnp.shape(array):
            raise ValueError(f"variables have no place for the saved {'/'.join(path)} of shape {jnp.shape(array)}")
        result[places[path]] = linen.meta.replace_boxed(old, array)
    return traverse_util.unflatten_dict(result)
