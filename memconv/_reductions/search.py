"""What `best_match` adds to a minimum: the k best matches that keep apart, and windows with gaps left out."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from memconv._chunking import even_share, map_blocks
from memconv._reductions import folds
from memconv._reductions.distances import Distance
from memconv._reductions.reductions import winning_distances, with_gradient
from memconv._window import Window

Matches = tuple[jax.Array, jax.Array]

# Distances that are held at a time, and the fewest filters whose distances are computed together.
_BLOCK, _FILTERS = 2**20, 8


def _gap_as_far(distances: jax.Array) -> jax.Array:
    return jnp.where(distances == distances, distances, jnp.inf)


_LEAST_WHOLE = dataclasses.replace(folds.LEAST, lift=lambda d, p: (_gap_as_far(d), p))


@dataclasses.dataclass(frozen=True)
class Search:
    """Two matches keep apart if their windows begin more than `exclusion` steps from each other along some axis."""

    k: int | None
    exclusion: tuple[int, ...]
    skip_gaps: bool

    def __call__(
        self,
        distance: Distance,
        window: Window,
        x: jax.Array,
        filters: jax.Array,
        counts: jax.Array,
        lengths: jax.Array | None,
    ) -> Matches:
        """Distances and positions, as `(N, [k,] F)`. `x` is padded already, but `window` still names its padding."""
        inner, whole = window.after_padding(), jnp.where(jnp.isfinite(x), x, 0)
        if self.k is None:
            found, positions = distance.fold(_LEAST_WHOLE, inner, x, filters, counts)
            missing = found == jnp.inf
            found = with_gradient(distance, inner, whole, filters, jnp.where(missing, 0, positions), found)
            return jnp.where(missing, jnp.inf, found), jnp.where(missing, -1, positions)

        sizes = jnp.zeros_like(counts)[:, None] + jnp.array([window.input_shape], jnp.int32)
        sizes = sizes if lengths is None else jnp.minimum(lengths[:, None], sizes)
        found, positions = self._several(distance, window, *lax.stop_gradient((x, filters)), counts, sizes)
        missing = found == jnp.inf
        again = lax.map(
            lambda at: winning_distances(distance, inner, whole, filters, at),
            jnp.where(missing, 0, positions).swapaxes(0, 1),
        )
        again = jnp.where(missing, 0, again.swapaxes(0, 1))
        # The search has no gradient, so the matches are measured again.
        return found + (again - lax.stop_gradient(again)), jnp.where(missing, -1, positions)

    def _several(
        self, distance: Distance, window: Window, x: jax.Array, filters: jax.Array, counts: jax.Array, sizes: jax.Array
    ) -> Matches:
        """Each choice rules out its neighbours, so this holds whole maps of distances, for a few filters at a time."""
        total, groups, each = math.prod(window.output_shape), window.groups, filters.shape[-1] // window.groups
        width = even_share(each, max(_BLOCK // total, _FILTERS) // groups)
        filters = filters.reshape(*filters.shape[:-1], groups, each)
        filters = jnp.pad(filters, [(0, 0)] * (filters.ndim - 1) + [(0, -each % width)])
        banks = lax.collapse(jnp.moveaxis(filters.reshape(*filters.shape[:-1], -1, width), -2, 0), -2)

        def block(arrays: tuple[jax.Array, ...]) -> Matches:
            x, counts, sizes = arrays

            def of_bank(bank: jax.Array) -> Matches:
                parts = distance.in_blocks(
                    lambda d, valid, _: jnp.where(valid, d, jnp.inf), window.after_padding(), x, bank, counts
                )
                return self._choose(window, lax.collapse(parts, 1, 3)[:, :total].swapaxes(1, 2), sizes)

            def in_order(a: jax.Array) -> jax.Array:
                a = a.reshape(*a.shape[:3], groups, width).transpose(2, 1, 3, 0, 4)
                return lax.collapse(lax.collapse(a, 3)[..., :each], 2)

            return jax.tree.map(in_order, lax.map(of_bank, banks))

        return map_blocks(block, (x, counts, sizes), even_share(max(len(x), 1), _BLOCK // (total * groups * width)))

    def _choose(self, window: Window, distances: jax.Array, sizes: jax.Array) -> Matches:
        """From `(N, F, positions)` to `(k, N, F)`. `sizes` is each example's shape, at which circular padding wraps."""
        everywhere = jnp.unravel_index(lax.iota(jnp.int32, distances.shape[-1])[None, None], window.output_shape)

        def take(distances: jax.Array, _: None) -> tuple[jax.Array, Matches]:
            position, near = lax.argmin(distances, 2, jnp.int32)[..., None], jnp.bool_(True)
            for axis, chosen in enumerate(jnp.unravel_index(position, window.output_shape)):
                steps = jnp.abs(everywhere[axis] - chosen) * window.strides[axis]
                if window.mode == "wrap":
                    steps = jnp.minimum(steps, sizes[:, axis, None, None] - steps)
                near &= steps <= self.exclusion[axis]
            least = jnp.take_along_axis(distances, position, 2)
            return jnp.where(near, jnp.inf, distances), (least[..., 0], position[..., 0])

        return lax.scan(take, _gap_as_far(distances) if self.skip_gaps else distances, length=self.k)[1]
