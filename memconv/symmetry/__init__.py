"""Ways to tie the entries of a weight, so that only its free values are stored.

A symmetry is a small frozen value with two methods, `free_shape(shape)` and `expand(free, shape)`, where `shape` is
the full weight's. `memconv.symmetric_dense` and `memconv.symmetric_conv` take any object that has them.

>>> import jax.numpy as jnp
>>> Mirror((0, 1)).free_shape((2, 5))
(1, 3)
>>> Mirror((0, 1)).expand(jnp.array([[1, 2, 3]]), (2, 5)).tolist()
[[1, 2, 3, 2, 1], [1, 2, 3, 2, 1]]
"""

from memconv.symmetry._base import Symmetry, group_size
from memconv.symmetry._groups import P4, P4M, group_pool
from memconv.symmetry._indexed import Hashed, Indexed
from memconv.symmetry._structured import Circulant, Mirror, Toeplitz, Transpose

__all__ = [
    "P4",
    "P4M",
    "Circulant",
    "Hashed",
    "Indexed",
    "Mirror",
    "Symmetry",
    "Toeplitz",
    "Transpose",
    "group_pool",
    "group_size",
]
