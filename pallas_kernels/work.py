"""What a kernel is asked to compute."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_kernels.cards import Card
from pallas_kernels.geometry import Geometry

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Work:
    """A term on a geometry.

    Attributes:
        term: elementwise in three groups of float32 arrays (inputs, kernels, outputs); gives a value for each sum.
        instructions: about how many one term takes, with its additions.
        approximate: whether `exp`, `log` and `sqrt` may use the card's own instructions, which are off by a few ulp.
        scale: multiplies each sum onto the inputs or the outputs, before it is written.
        rooted: whether the square root of each sum onto the outputs is written.
    """

    term: Callable[[Arrays, Arrays, Arrays], Arrays]
    instructions: int
    geometry: Geometry
    card: Card
    interpret: Any
    combine: str = "sum"
    approximate: bool = False
    scale: float = 1
    rooted: bool = False
