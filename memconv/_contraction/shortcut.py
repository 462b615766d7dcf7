"""A function whose values, or whose reverse-mode derivative, some platform computes in a way of its own.

Everything else (forward mode, higher derivatives, `vmap`, other platforms) goes through the function as written.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval

from memconv._contraction.backend import Backend
from memconv._contraction.primitive import register
from memconv._state import replaced

Arrays = Sequence[jax.Array]
# From the platform, the back end, the arguments, which of them move, and the cotangents, to their gradients or None.
Fast = Callable[[str, Backend, Arrays, Sequence[bool], Arrays], Arrays | None]

_shortcut_p = Primitive("shortcut")
_shortcut_p.multiple_results = True


def computed(
    slow: Callable[..., Arrays], fast: Callable[..., Arrays | None], backend: Backend, types: Any, *args: jax.Array
) -> Arrays:
    """`slow(*args)`, which has `types`. Unless it gives None, `fast(platform, backend, *args)` runs in its place."""
    return _shortcut_p.bind(*args, fn=slow, fast=fast, types=tuple(types), transposed=None, backend=backend)


def with_derivative(
    slow: Callable[..., Arrays], fast: Fast, backend: Backend, values: Arrays, *args: jax.Array
) -> Arrays:
    """`values`, which equal `slow(*args)`, with its derivative. Neither function may close over a traced array."""
    call = jax.custom_jvp(lambda values, *_: values)
    count = len(args)

    def rule(primals: Any, tangents: Any) -> Any:
        values, *args = primals
        moving = [not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in tangents[1:]]
        chosen = list(itertools.compress(args, moving))

        def at(point: Arrays) -> tuple[Callable[..., Arrays], Arrays]:
            return lambda *new: list(slow(*replaced(point, moving, new))), list(itertools.compress(point, moving))

        def forward(*flat: jax.Array) -> Arrays:
            return jax.jvp(*at(flat[:count]), list(flat[count:]))[1]

        def backward(*flat: jax.Array) -> Arrays:
            fn, point = at(flat[:count])
            return jax.vjp(fn, *point)[1](list(flat[count:]))

        def quickly(platform: str, backend: Backend, *flat: jax.Array) -> Arrays | None:
            return fast(platform, backend, flat[:count], moving, flat[count:])

        transposed = {"fn": backward, "fast": quickly, "types": tuple(map(jax.typeof, chosen)), "transposed": None}
        changes = _shortcut_p.bind(
            *args,
            *itertools.compress(tangents[1:], moving),
            fn=forward,
            fast=None,
            types=tuple(map(jax.typeof, values)),
            transposed=tuple(transposed.items()),
            backend=backend,
        )
        return call(values, *args), changes

    call.defjvp(rule, symbolic_zeros=True)
    return call(list(values), *args)


def _run(platform: str, *flat: jax.Array, fn: Any, fast: Any, backend: Backend, **_: Any) -> Arrays:
    if fast and (results := fast(platform, backend, *flat)) is not None:
        return results
    # A derivative needs none of the function's own values, which would be compiled for nothing.
    program = jax.make_jaxpr(fn)(*flat)
    jaxpr, _used = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
    return jax.core.eval_jaxpr(jaxpr, program.consts, *flat)


def _jvp(primals: Arrays, tangents: Sequence[Any], *, fn: Any, **_: Any) -> Any:
    moving = [not isinstance(t, ad.Zero) for t in tangents]
    point, changes = (list(itertools.compress(arrays, moving)) for arrays in (primals, tangents))
    return jax.jvp(lambda *new: list(fn(*replaced(primals, moving, new))), point, changes)


def _transpose(cotangents: Sequence[Any], *flat: Any, transposed: Any, backend: Backend, **_: Any) -> list[Any]:
    params = dict(transposed)
    args = flat[: -len(params["types"])]
    gradients = _shortcut_p.bind(*args, *map(ad.instantiate_zeros, cotangents), **params, backend=backend)
    return [None] * len(args) + [
        g if ad.is_undefined_primal(a) else None for a, g in zip(flat[len(args) :], gradients, strict=True)
    ]


def _batch(flat: Arrays, axes: Sequence[int | None], *, fn: Any, **_: Any) -> Any:
    results = jax.vmap(fn, tuple(axes))(*flat)
    return results, [0] * len(results)


_shortcut_p.def_abstract_eval(lambda *_, types, **params: types)
register(_shortcut_p, _run)
ad.primitive_jvps[_shortcut_p] = _jvp
ad.primitive_transposes[_shortcut_p] = _transpose
batching.primitive_batchers[_shortcut_p] = _batch
