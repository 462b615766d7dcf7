"""How a CPU takes a sum over one axis: see `passes`.

The summed axis is cut into `s` passes × `q` shares × `u` terms, where shares make a pass long enough if there are few
sums. One other axis is cut into `m` tiles, whose operands stay in the L1 cache, × `i` vector lanes. If the sums
outgrow the larger caches, the longest axis is cut into `c` chunks × `r` rows.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import lax

from memconv._contraction.backends.cpu.views import View

# Floats in a vector register, in an operand's tile, in the sums of a pass, and in those that need no shares.
_VECTOR, _TILE, _PASS, _LONG_PASS = 8, 2048, 2**20, 2**16
# Terms in a pass, usually and if that takes in a whole window, and shares without a loop. The program writes each out,
# so a small job takes half the terms and compiles sooner.
_TERMS, _WHOLE_WINDOW, _SHARES, _SMALL_JOB = 32, 80, 40, 2**23


@dataclasses.dataclass(frozen=True)
class Plan:
    parts: dict[str, str]  # the parts into which each axis is cut, but for those of size 1
    sizes: dict[str, int]
    order: str  # the axes of a pass's sums
    direct: bool = False  # one pass gives the sums in their own order, and copies no windows

    @classmethod
    def of(cls, views: Sequence[View], count: int, summed: str, kept: str) -> "Plan":
        """For `count` sums over the axis `summed`, which have the axes `kept`."""
        sizes = {axis: view.length(axis) for view in views for axis in view.axes}
        terms = math.prod(sizes.values())

        def cost(lanes: str) -> float:
            """Of one term: for lanes left empty, for rows of a single vector, and for entries gathered singly."""
            scattered = [view for view in views if lanes in view.axes and view.run(lanes) < _VECTOR]
            gathered = sum(view.size for view in scattered)
            return (
                _rounded_up(sizes[lanes], _VECTOR) / sizes[lanes]
                + (sizes[lanes] <= _VECTOR) / 4
                + 10 * gathered / terms
            )

        lanes, longest = min(reversed(kept), key=cost), max(kept, key=sizes.__getitem__)
        u = _terms_in_a_pass(views, sizes, summed, lanes, count)
        # One operand streams from the L2 cache as fast as it is used. Two do not.
        vectors, streams = -(-sizes[lanes] // _VECTOR), sum({lanes, summed} <= set(view.axes) for view in views)
        # Nor do rows a large power of two apart, which compete for the same sets of the L1 cache.
        whole = streams < 2 and u * sizes[lanes] <= 16 * _TILE and u * math.gcd(_VECTOR * vectors, 1024) <= 4 * _TILE
        i = _VECTOR * (vectors if whole else _fitting(vectors, _TILE // u // _VECTOR))
        in_place = [view for view in views if summed == "k" and view.repeats(u)]
        # Windows that begin side by side overlap, and so stay in cache however many lanes they fill.
        overlapping = [view.run("p") for view in in_place if lanes == "p" and view.run("p") >= _TERMS]
        i = next(iter(overlapping), i)
        parts = {axis: axis for axis in kept} | {summed: "squ", lanes: "mi"}
        sizes |= {"u": u, "m": -(-sizes[lanes] // i), "i": i}
        sums = count * math.prod(sizes[part] for axis in kept for part in parts[axis])

        rows, passes = sizes[parts[longest][0]], -(-sizes[summed] // u)
        last = lanes == "f" or (lanes == "g" and all(view.run("g") > 1 for view in views))
        direct = last and (i, u) == (sizes[lanes], sizes[summed]) and summed == "k"
        r = rows if direct else _fitting(rows, rows * _PASS // sums)
        gathered = max(view.size for view in views if summed in view.axes) // passes
        at_once = passes <= _SHARES and passes * max(sums, gathered // 2) <= _PASS
        q = passes if at_once else _fitting(passes, min(_PASS // 2 // max(sums * r // rows, gathered), passes // 6))
        if overlapping or (in_place and sums >= _LONG_PASS):
            q = 1  # Shares would need a gather.
        sizes |= {"c": -(-rows // r), "r": r, "s": -(-passes // q), "q": q}

        def real(axes: str) -> str:
            return "".join(axis for axis in axes if sizes[axis] > 1)

        order = ("qm" + kept.replace(lanes, "") + "i").replace(parts[longest][0], "r")
        parts[longest] = "cr" + parts[longest][1:]
        return cls({axis: real(cut) for axis, cut in parts.items()}, sizes, real(order), direct)

    def shape(self, axes: str) -> list[int]:
        return [self.sizes[axis] for axis in axes]

    def length(self, axis: str) -> int:
        """Of `axis`, filled up to a whole number of its parts."""
        return math.prod(self.shape(self.parts[axis]))

    def spread(self, a: jax.Array, axes: str, onto: str) -> jax.Array:
        """`a`, which has `axes`, broadcast to the axes `onto`."""
        places = sorted(map(onto.index, axes))
        return lax.broadcast_in_dim(lax.transpose(a, [axes.index(onto[i]) for i in places]), self.shape(onto), places)


def _terms_in_a_pass(views: Sequence[View], sizes: dict[str, int], summed: str, lanes: str, count: int) -> int:
    """A pass that takes whole windows, or equal parts of them, reads them in place."""
    small, length = math.prod(sizes.values()) < _SMALL_JOB, sizes[summed]
    if summed == "k" and not small and length <= _WHOLE_WINDOW and length * sizes[lanes] <= _TILE:
        return length
    most = _TERMS // (2 if count > 1 or small else 1)
    near = sorted(range(most // 2, most * 3 // 2 + 1), key=lambda u: abs(u - most))
    equal = [u for u in near if summed == "k" and any(view.repeats(u) for view in views)]
    return next(iter(equal), most if length % most == 0 else _fitting(length, most * 5 // 4))


def _rounded_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _fitting(total: int, about: int) -> int:
    """A part size of `about` or somewhat less that wastes the least of `total`; or `total`, if that is little more."""
    about = max(about, 1)
    if 4 * total <= 5 * about:
        return total
    return min(range(about, about // 2, -1), key=lambda size: _rounded_up(total, size))
