"""Layers with tied weights for `flax.linen`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike

from memconv._layers.tied import DENSE_DEFAULT, TiedConv, TiedDense, normalize_by_group, parameter_specs
from memconv.linen._base import ConvBase
from memconv.linen._fixed import held
from memconv.symmetry import Symmetry
from memconv.symmetry._base import as_array
from memconv.symmetry._products import dense_shape


class SymmetricDense(TiedDense, linen.Dense):
    """`y = x @ symmetry.expand(free, (channels, features)) + bias`, in place of `flax.linen.Dense`.

    Takes `Dense`'s arguments, and the `symmetry` that `memconv.nnx.SymmetricDense` describes. An index table is held
    in the `"constants"` collection.

    >>> variables = SymmetricDense(6).init(jax.random.key(0), jnp.ones((2, 4)))
    >>> jax.tree.map(jnp.shape, variables["params"])
    {'bias': (6,), 'free': (2, 3)}
    """

    symmetry: Symmetry = DENSE_DEFAULT

    @linen.compact
    def __call__(self, inputs: ArrayLike) -> jax.Array:
        """`(*batch, channels)` to `(*batch, features)`."""
        self._refuse_other_product(dot_general=self.dot_general, dot_general_cls=self.dot_general_cls)
        shape = dense_shape(jnp.shape(inputs), self.features)
        specs = parameter_specs(self.symmetry, shape, self.kernel_init, self.bias_init, self.use_bias)
        values = [self.param(name, init, shape, self.param_dtype) for name, (init, shape) in specs.items()]
        arrays: list[Any] = self.promote_dtype(as_array("inputs", inputs), *values, dtype=self.dtype)
        return self._forward(self.features, *arrays)

    def _stored_symmetry(self) -> Symmetry:
        return held(self, "symmetry", self.symmetry)


class SymmetricConv(TiedConv, ConvBase):
    """A convolution whose kernel is `symmetry.expand(free, kernel_shape)`, in place of `flax.linen.Conv`.

    Takes the options of `memconv.nnx.SymmetricConv`. An index table is held in the `"constants"` collection.

    >>> variables = SymmetricConv(8, (3, 3)).init(jax.random.key(0), jnp.ones((2, 9, 9, 1)))
    >>> jax.tree.map(jnp.shape, variables["params"])
    {'bias': (8,), 'free': (3, 2, 1, 8)}
    """

    def _features(self) -> int:
        return self.features

    def _stored_symmetry(self) -> Symmetry:
        return held(self, "symmetry", self.symmetry)


class GroupBatchNorm(linen.BatchNorm):
    """`flax.linen.BatchNorm` with statistics, scale and bias shared across the group axis, which keeps it equivariant.

    Takes `BatchNorm`'s arguments, and by keyword a `group_size`: 4 after a `P4` layer, and 8 after `P4M`.

    >>> variables = GroupBatchNorm(False, group_size=4).init(jax.random.key(0), jnp.ones((2, 5, 5, 8)))
    >>> variables["params"]["scale"].shape
    (2,)
    """

    group_size: int = dataclasses.field(kw_only=True)

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        batch_norm = functools.partial(super().__call__, use_running_average=use_running_average)
        return normalize_by_group(batch_norm, x, self.group_size, self.axis, mask)
