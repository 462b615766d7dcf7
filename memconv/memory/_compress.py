"""Keep what the backward pass needs in fewer bytes.

Packing all residuals after the forward pass and unpacking them before the backward pass would raise the peak, since
both forms would be alive at once. So both passes are replayed step by step here: each residual is packed where it
is made and unpacked where it is used, and barriers keep XLA from moving either.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from memconv._jaxprs import Graph, Step, Value, closure_converted
from memconv._state import as_pytree, is_float, pure_call
from memconv.memory._keeping import Keeping, Loop
from memconv.memory._packing import FORMATS
from memconv.memory._passes import Passes
from memconv.memory._slopes import fold_slopes

# Steps whose operands XLA writes to memory anyway, so that a barrier in front of them costs no fusion.
_UNFUSED = {"conv_general_dilated", "dot_general", "custom_vjp_call", "cond", "scan", "while", "shard_map"}
_MOST_WAITING = 6


def _largest(values: Sequence[Value]) -> Value:
    return max(values, key=lambda value: value.aval.size)


def _run_forward(passes: Passes, keeping: Keeping, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The results, and the stored form of each kept value."""
    arrays = dict(zip(passes.inputs, inputs, strict=True))
    kept, packings = keeping.kept, keeping.packings
    stored = {value: packings[value].pack(array) if value in packings else array for value, array in arrays.items()}
    waiting: dict[Value, Any] = {}
    for step in passes.forward:
        computed = [value for value in step.inputs if value.step]
        if waiting and computed and (step.name in _UNFUSED or len(waiting) >= _MOST_WAITING):
            anchor = _largest(computed)
            arrays[anchor], done = jax.lax.optimization_barrier((arrays[anchor], list(waiting.values())))
            stored.update(zip(waiting, done, strict=True))
            waiting.clear()
        results = step.run([arrays.get(value, value.constant) for value in step.inputs])
        for value, array in zip(step.outputs, results, strict=True):
            arrays[value] = array
            if value in packings:
                with step.origin():
                    stored[value] = waiting[value] = packings[value].pack(array)
            elif value in kept:
                stored[value] = array
                if value.aval.dtype == bool:  # Else XLA keeps the floats that a mask is made from, in its place.
                    waiting[value] = array
    return [arrays.get(value, value.constant) for value in passes.results], [stored[value] for value in kept]


class _Backward:
    """One run of the backward pass, which computes whatever does not depend on a cotangent as late as it can."""

    def __init__(self, passes: Passes, keeping: Keeping, stored: Sequence[Any]) -> None:
        self.passes, self.keeping = passes, keeping
        self.stored = dict(zip(keeping.kept, stored, strict=True))
        self.arrays: dict[Value, Any] = {}

    def read(self, value: Value, after: Value | None = None) -> Any:
        """The array of `value`. What it needs unpacked waits until `after` is computed."""
        if value in self.arrays or value.constant is not None:
            return self.arrays.get(value, value.constant)
        if value in self.stored:
            stored, packing = self.stored[value], self.keeping.packings.get(value)
            if after and (packing or value in self.keeping.fenced):
                self.arrays[after], stored = jax.lax.optimization_barrier((self.arrays[after], stored))
            self.arrays[value] = packing.unpack(stored) if packing else stored
        elif step := self.keeping.centrings.get(value):
            centred, mean = self.read(step.outputs[0], after), self.read(step.inputs[1], after)
            self.arrays[value] = (centred + mean).astype(value.aval.dtype)
        else:
            assert value.step
            self.run(value.step, after)
        return self.arrays[value]

    def run(self, step: Step, after: Value | None) -> None:
        for value in step.inputs:
            self.read(value, after)  # It may replace the array of `after`, so operands are gathered afterwards.
        self.arrays.update(zip(step.outputs, step.run([self.read(value) for value in step.inputs]), strict=True))

    def gradients(self, cotangents: Sequence[Any]) -> list[Any]:
        linear, zero = set(self.passes.cotangents), set()
        for value, cotangent in zip(self.passes.cotangents, cotangents, strict=True):
            if isinstance(cotangent, SymbolicZero):
                zero.add(value)
            else:
                self.arrays[value] = cotangent
        for step in self.passes.backward:
            carried = [value for value in step.inputs if value in linear]
            if carried:
                linear.update(step.outputs)
            if carried and zero.issuperset(carried) and step.name != "optimization_barrier":
                zero.update(step.outputs)  # As in JAX, an unused result adds nothing, not 0 × its derivative.
            elif carried or step.equation.effects:
                self.arrays.update({value: jnp.zeros_like(value.aval) for value in zero.intersection(carried)})
                self.run(step, _largest(carried) if carried else None)
        return [None if value in zero else self.read(value) for value in self.passes.gradients]


def _with_packed_loops(format: str, step: Step, operands: list[Any]) -> Sequence[Any]:
    """Run `step`. A scan stacks its residuals as it goes, so they are packed in its body."""
    if step.name != "scan":
        return step.run(operands)
    constants, carry, _ = step.scan_groups(operands)
    body = _with_packed_residuals(
        step.bodies[0], format, Loop(len(constants), len(carry), step.equation.params["length"])
    )
    return step.scan(body, operands)


def _with_packed_residuals(graph: Graph, format: str, loop: Loop) -> Callable[..., list[Any]]:
    """The function of `graph`, with a backward pass that starts from packed residuals."""

    def fn(*arrays: Any) -> list[Any]:
        return graph.run(arrays, functools.partial(_with_packed_loops, format))

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        inputs = [primal.value for primal in primals]
        perturbed = [primal.perturbed and is_float(jax.typeof(primal.value)) for primal in primals]
        passes = Passes(fn, inputs, perturbed)
        fold_slopes(passes)
        keeping = Keeping(passes, format, loop)

        def backward(stored: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            of_floats = [ct for ct, result in zip(cotangents, passes.results, strict=True) if is_float(result.aval)]
            gradients = iter(_Backward(passes, keeping, stored).gradients(of_floats))
            return tuple(next(gradients) if flag else None for flag in perturbed)

        results, stored = _run_forward(passes, keeping, inputs)
        return results, jax.tree_util.Partial(backward, stored)

    packed = jax.custom_vjp(lambda *arrays: graph.run(arrays))
    packed.defvjp(forward, lambda pullback, cotangents: pullback(cotangents), symbolic_zeros=True)
    return packed


def _format_name(dtype: Any) -> str:
    for name in FORMATS:
        if jnp.dtype(name) == dtype:
            return name
    raise ValueError(f"dtype must be bfloat16, float16 or int8, got dtype={dtype!r}")


def compress_residuals[**P, R](fn: Callable[P, R], dtype: DTypeLike) -> Callable[P, R]:
    """`fn`, keeping the activations that its backward pass needs in bfloat16, float16 or block-scaled int8.

    The value is unchanged, and the gradient approximate. An array is rounded only where the backward pass multiplies
    by it and that is harmless. Any other is kept wider or computed again. Wrap as much as you can in one call, such as
    a whole network: the arguments of `fn` are left alone. Large values do not overflow, and NaN and infinity stay
    what they are.

    Args:
        fn: an NNX module, or a function of arrays, pytrees and Flax modules. Modules keep their shared layers, random
            streams, new statistics and sown values.
        dtype: `jnp.bfloat16`, `jnp.float16`, `jnp.int8`, or the name of one.

    >>> import jax, jax.numpy as jnp, memconv
    >>> x, loss = jnp.linspace(0, 1, 1024), lambda x: jnp.sin(x).sum()
    >>> [memconv.saved_residuals(f, x).total_bytes for f in (loss, compress_residuals(loss, "int8"))]
    [4096, 1088]
    """
    function, format = as_pytree(fn), _format_name(dtype)

    @functools.wraps(fn, updated=())
    def compressed(*args: P.args, **kwargs: P.kwargs) -> R:
        with pure_call(function, *args, **kwargs) as call:
            # Arrays that fn closes over become arguments, so that they get their gradients.
            closed, captured, _ = closure_converted(call.flat, *call.arrays)
            return call.finish(_with_packed_residuals(Graph(closed.program()), format, Loop())(*captured, *call.arrays))

    return compressed
