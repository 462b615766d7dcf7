"""Sums over positions, and the whole map. Their derivatives compute the distances again, in a kernel or by blocks."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memconv._contraction.backend import Backend
from memconv._contraction.formula import Formula
from memconv._contraction.primitive import traced
from memconv._contraction.shortcut import computed, with_derivative
from memconv._contraction.simplify import factored
from memconv._contraction.sums import Operands, Pullback, Sum
from memconv._reductions.distances import Distance
from memconv._sharding import varying_alike
from memconv._window import Window

Arrays = Sequence[jax.Array]


def _itself(d: jax.Array) -> Arrays:
    return [d]


def kernel_gradients(
    name: str,
    platform: str,
    backend: Backend,
    job: Sum,
    operands: Operands,
    moving: Sequence[bool],
    cotangent: Any,
    *more: Any,
) -> list[jax.Array] | None:
    """By `Backend.special`, the gradients of a distance's input with its two moving statistics, and of its filters."""
    job, operands = traced(job, operands)

    def gradients(inputs: Arrays, kernels: Arrays, others: Arrays) -> Arrays:
        pull = jax.vjp(lambda *groups: job.term(*groups, True)[0], inputs, kernels, others[:-1])[1]
        (dx,), (dt,), statistics = pull(others[-1])
        return [dx, *statistics[1:]] * moving[0] + [dt] * moving[1]

    wide, statistics = job.dtypes[0], len(operands.outputs)
    term, scales = factored(Formula.of(gradients, [[wide], [wide], [wide] * (statistics + 1)]))
    # On a GPU a product in the cotangent is cheaper than another pass over the input's gradient.
    common = 1 if platform == "cpu" else scales[0]
    pullback = Pullback(
        lambda *args: cotangent(*args) * common,
        term,
        (int(moving[0]), max(statistics - 1, 0) * moving[0], int(moving[1])),
    )
    sums = backend.special(name, platform, job, operands, pullback, *more)
    return sums and [a * (scale / common) for a, scale in zip(sums, scales, strict=True)]


@dataclasses.dataclass(frozen=True)
class Totals:
    """The sum of each of `summands(distance, *each)` over the first `counts` rows of positions of `prepared(x)`.

    `summands` is elementwise, and `each` are `(N, F)`. `last_gradient(self, arguments, cotangents)` is that of
    the last of `each`.
    """

    distance: Distance
    window: Window
    summands: Callable[..., Arrays] = _itself
    prepared: Callable[[jax.Array], jax.Array] = jnp.asarray
    last_gradient: Callable[["Totals", Arrays, Arrays], jax.Array] | None = None

    def with_derivative(
        self, values: Arrays, x: jax.Array, filters: jax.Array, counts: jax.Array, *each: jax.Array
    ) -> Arrays:
        """`values`, which are these sums, with their derivative."""
        args = varying_alike([x, filters, counts, *each])
        if self.distance.plain:
            return self._in_blocks(*args)
        return with_derivative(self._in_blocks, self._by_kernels, self.distance.backend, values, *args)

    def _in_blocks(self, x: jax.Array, filters: jax.Array, counts: jax.Array, *each: jax.Array) -> Arrays:
        def block(d: jax.Array, valid: jax.Array, each: Arrays) -> Arrays:
            return [jnp.where(valid, a, 0).sum(1) for a in self.summands(d, *(a[:, None] for a in each))]

        return [a.sum(1) for a in self.distance.in_blocks(block, self.window, self.prepared(x), filters, counts, each)]

    def _by_kernels(
        self, platform: str, backend: Backend, args: Arrays, moving: Sequence[bool], cotangents: Arrays
    ) -> Arrays | None:
        if any(moving[2:-1] if self.last_gradient else moving[2:]) or not args[0].size:
            return None
        gradients = self._in_one_kernel(platform, backend, args, moving, cotangents) if any(moving[:2]) else []
        if gradients is None or not (self.last_gradient and moving[-1]):
            return gradients
        return [*gradients, self.last_gradient(self, args, cotangents)]

    def _in_one_kernel(
        self, platform: str, backend: Backend, args: Arrays, moving: Sequence[bool], cotangents: Arrays
    ) -> Arrays | None:
        x, filters, counts, *each = args

        def arrange(x: jax.Array) -> tuple[tuple[jax.Array, ...], tuple]:
            job, operands = self.distance.job(self.window, self.prepared(x), filters)
            return (*operands.inputs, *operands.outputs[1:]), (jax.tree_util.Partial(lambda: job), operands)

        _, pull_statistics, (get_job, operands) = jax.vjp(arrange, x, has_aux=True)
        job = get_job()

        def cotangent(total: jax.Array, *values: jax.Array) -> jax.Array:
            def summands(total: jax.Array) -> Arrays:
                return list(self.summands(self.distance.finish(total), *values[: len(each)]))

            return jax.vjp(summands, total)[1](list(values[len(each) :]))[0]

        valid = counts * math.prod(self.window.output_shape[1:])
        if not (
            sums := kernel_gradients(
                "pull_back", platform, backend, job, operands, moving, cotangent, valid, (*each, *cotangents)
            )
        ):
            return None
        dx = pull_statistics((sums[0].astype(x.dtype), *sums[1 : max(len(operands.outputs), 1)]))[0] if moving[0] else x
        return list(itertools.compress([dx, sums[-1].astype(filters.dtype)], moving))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistanceMap(Totals):
    """The distance at every position, as `(N, *positions, F)` in `dtype`, with no sum over them."""

    dtype: jnp.dtype

    def __call__(self, x: jax.Array, filters: jax.Array) -> jax.Array:
        args = varying_alike([x, filters, jnp.full_like(x, self.window.output_shape[0], jnp.int32, x.shape[:1])])
        if self.distance.plain:
            return self._in_blocks(*args)[0]
        like = jax.typeof(args[0]).update(
            shape=(len(x), *self.window.output_shape, filters.shape[-1]), dtype=self.dtype
        )
        values = computed(self._in_blocks, self._values, self.distance.backend, [like], *jax.lax.stop_gradient(args))
        return self.with_derivative(values, *args)[0]

    def _in_blocks(self, x: jax.Array, filters: jax.Array, counts: jax.Array, *_: jax.Array) -> Arrays:
        blocks = self.distance.in_blocks(lambda d, *_: d.astype(self.dtype), self.window, x, filters, counts)
        y = jax.lax.collapse(blocks, 1, 3)[:, : math.prod(self.window.output_shape)]
        return [y.reshape(len(x), *self.window.output_shape, filters.shape[-1])]

    def _values(self, platform: str, backend: Backend, x: jax.Array, filters: jax.Array, _: jax.Array) -> Arrays | None:
        job, operands = traced(*self.distance.job(self.window, x, filters))
        return backend.special("unfolded", platform, dataclasses.replace(job, dtypes=(self.dtype,)), operands)
