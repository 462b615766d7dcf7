"""Values that take several passes over each window of each channel, in one kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import addressing, skeleton, tiles
from pallas_kernels.correlation import Walked
from pallas_kernels.position_sums import forward_plan
from pallas_kernels.skeleton import Ref
from pallas_kernels.work import Arrays, Work


def over_windows(work: Work, x: jax.Array, recipe: Callable[..., Arrays], count: int) -> list[jax.Array]:
    """The `count` results of `recipe(first value, over_window, taps)`, as `(N, *positions, C)`.

    `over_window(combine, term, *values)` combines `term(x, *values)` over each window.
    """
    geometry, needs = work.geometry, tiles.Needs(work.instructions, count + 1, 1, 0)
    plan = forward_plan(work, x, jax.ShapeDtypeStruct((*geometry.window, 1, x.shape[-1]), x.dtype), needs)

    def body(block: Arrays, walked: Walked, results: Sequence[Ref]) -> None:
        place = plan.place(*block)
        (start,) = plan.reaches(walked.lines, place)(0)(0)
        (((first,), _),) = plan.load(walked, place, start)

        def over_window(combine: str, term: Callable[..., jax.Array], *values: Any) -> jax.Array:
            return plan.accumulate(walked, place, lambda x, _: [term(*x, *values)], combine=combine)[0]

        for ref, value in zip(results, recipe(first, over_window, math.prod(geometry.window)), strict=True):
            addressing.write(work, ref, plan.here(place), value)

    shape, grid = (len(x), *geometry.output_shape, x.shape[-1]), (plan.row_tiles, plan.groups, plan.column_tiles)
    results = [jax.ShapeDtypeStruct((math.prod(shape),), jnp.float32)] * count
    return [
        a.reshape(shape) for a in skeleton.launch("over_windows", work, body, grid, [plan.walked([x], [])], results)
    ]
