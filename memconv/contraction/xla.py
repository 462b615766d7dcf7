"""The XLA back end. The windows of one block of positions are written out, and the term is summed over one axis.

Axes go by letter: `p` position, `g` group, `k` tap and channel within the group, `f` filter within the group.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from memconv.contraction.blocks import in_blocks
from memconv.contraction.patches import patches
from memconv.contraction.sums import INPUTS, KERNELS, OUTPUTS, Operands, Sum, Term, summing_dtype

_AXES = {INPUTS: "pgk", KERNELS: "kgf", OUTPUTS: "pgf"}
_SUMMED = {INPUTS: "f", KERNELS: "p", OUTPUTS: "k"}

# Elements in a block's windows or outputs: on a CPU they stay in cache, elsewhere they must fill the chip.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**20, 2**22
# Terms that one pass adds to each sum, best first. Their operands must fit the vector registers.
_UNROLLS = (8, 9, 10, 7, 6, 12, 5)
# The shortest innermost loop that runs at the full vector rate, and the fewest sums that pay for starting a pass.
_VECTOR, _PASS = 16, 2**16


def run(job: Sum, operands: Operands, *, cpu: bool) -> Sequence[jax.Array]:
    widest = max(job.window.taps * operands.inputs[0].shape[-1], operands.kernels[0].shape[-1])
    positions = (_CPU_BLOCK if cpu else _ACCELERATOR_BLOCK) // widest
    return in_blocks(functools.partial(_run_block, cpu=cpu), job, operands, max(positions, 4 * _VECTOR))


def _run_block(job: Sum, operands: Operands, *, cpu: bool) -> list[jax.Array]:
    window, dtype = job.window, summing_dtype(operands)
    *_, channels, features = operands.kernels[0].shape
    sizes = {
        "p": operands.inputs[0].shape[0] * math.prod(window.output_shape),
        "g": window.groups,
        "k": window.taps * channels,
        "f": features // window.groups,
    }

    def flat(kind: int, a: jax.Array) -> jax.Array:
        a = patches(a.astype(dtype), window) if kind == INPUTS else a.astype(dtype)
        return a.reshape([sizes[axis] for axis in _AXES[kind]])

    flattened = Operands(*(tuple(flat(kind, a) for a in group) for kind, group in enumerate(operands)))
    sums = (_sum_in_passes if cpu else _sum_at_once)(job, flattened, sizes)
    if job.onto == INPUTS:
        fold = jax.linear_transpose(functools.partial(flat, INPUTS), jax.ShapeDtypeStruct(job.shape(operands), dtype))
        sums = [fold(total)[0] for total in sums]
    return [total.reshape(job.shape(operands)).astype(dtype) for total, dtype in zip(sums, job.dtypes, strict=True)]


def _ordered(a: jax.Array, axes: str, order: str) -> jax.Array:
    """`a`, whose axes are `axes`, with them in the order that `order` has them."""
    return a.transpose([axes.index(axis) for axis in order if axis in axes])


def _spread(a: jax.Array, axes: str, onto: str, sizes: dict[str, int]) -> jax.Array:
    places = [i for i, axis in enumerate(onto) if axis in axes]
    return lax.broadcast_in_dim(_ordered(a, axes, onto), [sizes[axis] for axis in onto], places)


def _sum_at_once(job: Sum, operands: Operands, sizes: dict[str, int]) -> list[jax.Array]:
    """GPUs and TPUs fuse a term into its reduction, unless two reductions share it: the barriers keep them apart."""
    axes = _SUMMED[job.onto] + _AXES[job.onto]
    sums = []
    for i in range(len(job.dtypes)):
        operands = lax.optimization_barrier(operands)
        groups = [[_spread(a, _AXES[kind], axes, sizes) for a in group] for kind, group in enumerate(operands)]
        sums.append(job.term(*groups)[i].sum(0))
    return sums


def _sum_in_passes(job: Sum, operands: Operands, sizes: dict[str, int]) -> list[jax.Array]:
    """On a CPU, XLA's reductions are slow and its elementwise loops fast: each pass adds a few terms to every sum.

    Where there are few sums, each is split into shares, along a new axis `q`, to make a pass long enough.
    """
    summed, axes = _SUMMED[job.onto], _AXES[job.onto]
    parts, start = [], 0
    while left := sizes[summed] - start:
        unroll = left if left <= max(_UNROLLS) else next((u for u in _UNROLLS if left % u == 0), _UNROLLS[0])
        most = max(1, min(_PASS // math.prod(sizes[axis] for axis in axes), left // unroll))
        shares = next((q for q in range(most, most // 2, -1) if left // unroll % q == 0), most)
        stop = sizes[summed] - left % (unroll * shares)
        groups = [
            [lax.slice_in_dim(a, start, stop, 1, _AXES[kind].index(summed)) if kind != job.onto else a for a in group]
            for kind, group in enumerate(operands)
        ]
        cut = sizes | {"s": (stop - start) // (unroll * shares), "u": unroll, "q": shares}
        parts.append(_passes(job.term, job.onto, groups, cut))
        start = stop
    return [functools.reduce(jnp.add, results) for results in zip(*parts, strict=True)]


def _passes(term: Term, onto: int, groups: Sequence[Sequence[jax.Array]], sizes: dict[str, int]) -> list[jax.Array]:
    """Sum an axis of `s` passes × `u` terms × `q` shares."""
    # The innermost axis is one that the large operands already have innermost, unless those are all short.
    candidates = {INPUTS: "kgp", KERNELS: "fkgq" if sizes["f"] > sizes["k"] else "kfgq", OUTPUTS: "fgp"}[onto]
    inner = next((axis for axis in candidates if sizes[axis] >= _VECTOR), max(candidates, key=sizes.__getitem__))
    order = ("q" + _AXES[onto]).replace(inner, "") + inner

    def arranged(kind: int, a: jax.Array) -> tuple[jax.Array, str]:
        axes = _AXES[kind].replace(_SUMMED[onto], "suq")
        a = a.reshape([sizes[axis] for axis in axes])
        if inner not in axes:
            return a, axes
        return _ordered(a, axes, "su" + order), "".join(axis for axis in "su" + order if axis in axes)

    operands = [[arranged(kind, a) for a in group] for kind, group in enumerate(groups)]

    def pick(a: jax.Array, axes: str, axis: str, index: int | jax.Array) -> tuple[jax.Array, str]:
        if axis not in axes:
            return a, axes
        if isinstance(index, int):
            return lax.index_in_dim(a, index, axes.index(axis), keepdims=False), axes.replace(axis, "")
        a = lax.dynamic_index_in_dim(a, index, axes.index(axis), keepdims=False, allow_negative_indices=False)
        # Fused into the pass, this slice would keep it from being vectorised, which is ten times slower.
        return lax.optimization_barrier(a), axes.replace(axis, "")

    def terms(current: Sequence[Sequence[tuple[jax.Array, str]]], u: int) -> tuple[jax.Array, ...]:
        return term(*([_spread(*pick(a, axes, "u", u), order, sizes) for a, axes in group] for group in current))

    def one_pass(s: jax.Array, sums: list[jax.Array] | None) -> list[jax.Array]:
        current = [[pick(a, axes, "s", s) for a, axes in group] for group in operands]
        for u in range(sizes["u"]):
            sums = list(terms(current, u) if sums is None else map(jnp.add, sums, terms(current, u)))
        return sums or []

    first = jnp.zeros((), int)
    if sizes["s"] == 1:
        sums = lax.optimization_barrier(one_pass(first, None))
    else:
        zeros = [
            jnp.zeros(a.shape, a.dtype)
            for a in jax.eval_shape(
                lambda: terms([[pick(a, axes, "s", 0) for a, axes in group] for group in operands], 0)
            )
        ]
        sums = lax.fori_loop(0, sizes["s"], one_pass, zeros)
    return [_ordered(total.sum(order.index("q")), order.replace("q", ""), _AXES[onto]) for total in sums]
