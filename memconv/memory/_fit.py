"""Place recomputation so that a function's gradient fits a budget."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from memconv._jaxprs import Step
from memconv._state import Split, as_pytree, is_float, replaced
from memconv.memory._cards import Target
from memconv.memory._costs import total_flops
from memconv.memory._placing import Choice, Placer, trials
from memconv.memory._report import MemoryReport, memory_report
from memconv.memory._residuals import differentiated
from memconv.memory._schedule import Segment
from memconv.memory._sources import source_line
from memconv.memory._tables import ShownAsTable, as_text, format_bytes, make_table, short_line
from memconv.memory._targets import named_sharding, tracing_for

if TYPE_CHECKING:
    from rich.table import Table

_COMPILES = 6


class BudgetError(ValueError):
    """No placement that was tried meets the budget. `report` is the plan with the least peak."""

    def __init__(self, message: str, report: MemoryReport) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return self.args[0]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fitted(ShownAsTable):
    """A function with recomputation placed in it. Call it as the original; printing it shows the choice.

    It is a pytree that holds `fn` if that is a module, so a gradient can be taken with respect to it.

    Attributes:
        fn: the original.
        report: XLA's plan for its gradient.
        plain_report: that of the original.
        flops: the operations of the original's gradient.
        extra_flops: those that recomputation adds.
        compiles: the number of compiles that the search took.
    """

    fn: Callable[..., Any]
    report: MemoryReport
    plain_report: MemoryReport
    flops: int
    extra_flops: int
    compiles: int
    _call: Callable[..., Any]
    _choice: Choice

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.fn, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @functools.cached_property
    def _shell(self) -> "Fitted":
        """All but a module, as one object for every copy, by which `jax.jit` knows them for the same."""
        return dataclasses.replace(self, fn=Fitted.__call__) if Split(self.fn).arrays else self

    def tree_flatten(self) -> tuple[list[Any], "Fitted"]:
        return ([] if self._shell is self else [self.fn]), self._shell

    @classmethod
    def tree_unflatten(cls, shell: "Fitted", modules: Sequence[Any]) -> "Fitted":
        copy = dataclasses.replace(shell, fn=modules[0] if modules else shell.fn)
        vars(copy)["_shell"] = shell
        return copy if modules else shell

    def __rich__(self) -> "Table":
        rows: dict[tuple[str, str, str], tuple[int, float]] = {}
        for step, count, again in self._choice.regions:
            key = f"worked through in {count} parts", _place(step), ""
            count, flops = rows.get(key, (0, 0))
            rows[key] = count + 1, flops + again
        for segment, times in self._choice.schedule.recomputed():
            count, flops = rows.get(key := _description(segment), (0, 0))
            rows[key] = count + 1, flops + times * segment.flops
        cells = [(*key, str(count), _format_flops(flops) if flops else "") for key, (count, flops) in rows.items()]
        caption = (
            f"Peak on {self.report.target}: {format_bytes(self.report.peak_bytes)}, "
            f"from {format_bytes(self.plain_report.peak_bytes)}. Extra work: {_format_flops(self.extra_flops)}, "
            f"which is {self.extra_flops / max(self.flops, 1):.1%} of the gradient's."
        )
        headings, title = ("what", "from", "to", "places", "extra work"), "Recomputation"
        return make_table(headings, cells, title=title, caption=caption, numeric=headings[-2:])


def _place(step: Step) -> str:
    return short_line(source_line(step))


def _description(segment: Segment) -> tuple[str, str, str]:
    first, last = _place(segment.steps[0]), _place(segment.steps[-1])
    if segment.recomputed:
        return "computed again", first, last
    ((step, looping),) = segment.loopings.items()
    steps = f"{looping.chunks * looping.size} of a loop's {step.equation.params['length']} steps"
    return f"{steps} again, {looping.size} at a time", first, ""


def _format_flops(count: float) -> str:
    return f"{count / 1e9:,.3f} GFLOP"


def _budget_bytes(budget: float | str) -> int:
    import pydantic

    count = 0
    if isinstance(budget, str | numbers.Real) and not isinstance(budget, bool):
        with contextlib.suppress(ValueError, OverflowError):
            given = budget if isinstance(budget, str) else int(budget)
            count = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(given))
    if count <= 0:
        raise ValueError(f'budget must be a positive number of bytes, or text such as "16GB", got budget={budget!r}')
    return count


def _gradient(call: Callable[..., Any], argnums: int | Sequence[int]) -> Callable[..., Any]:
    """From `fn` and its arguments to the gradients of `call(fn, *args)`, its other results and its modules' new state.

    A first result that is a scalar is the loss. Otherwise all floats among the results have a cotangent.
    """

    def gradient(fn: Callable[..., Any], *args: Any) -> Any:
        given = Split((fn, *args))
        flags = differentiated(given, len(args), argnums)

        def loss(chosen: list[jax.Array]) -> tuple[Any, Any]:
            fn, *args = given.merged(arrays := replaced(given.arrays, flags, chosen))
            results = Split(call(fn, *args)).arrays
            state = [new for new in Split((fn, *args)).arrays if not any(new is old for old in arrays)]
            if not (floats := list(filter(is_float, results))):
                raise TypeError("fn must return a floating-point array to differentiate, such as a loss")
            if floats[0] is results[0] and not results[0].shape:
                return results[0], (results[1:], state)
            # XLA must not know the cotangents, or it would simplify the backward pass around them.
            weights = jax.lax.optimization_barrier([jnp.ones_like(result) for result in floats])
            return sum(jnp.vdot(*pair).real for pair in zip(floats, weights, strict=True)), (results, state)

        return jax.grad(loss, has_aux=True)(list(itertools.compress(given.arrays, flags)))

    return gradient


def _flops(target: str | None, gradient: Callable[..., Any], *args: Any) -> int:
    given = Split(args)
    with tracing_for(target, given.arrays) as arrays:
        return total_flops(jax.make_jaxpr(lambda *arrays: gradient(*given.merged(arrays)))(*arrays).jaxpr)


def fit_in_memory(
    fn: Callable[..., Any],
    *args: Any,
    budget: float | str,
    argnums: int | Sequence[int] = 0,
    target: Target | str | None = None,
) -> Callable[..., Any]:
    """`fn`, with the least recomputation found that keeps the planned peak of its gradient within `budget`.

    It cuts the traced function where little is alive, checkpoints long scans in chunks, and works through huge arrays
    such as attention's weights in parts. A model of XLA's memory chooses, and XLA's plan confirms, in at most six
    compiles. Values, random masks and state updates are unchanged, and so are gradients, but for the order of sums.

    Args:
        fn: a loss, which may return `(loss, aux)`, or any other function or NNX module.
        *args: arrays, `jax.ShapeDtypeStruct`s, Flax modules, or pytrees of them. Other values are constants.
        budget: for `memory_report(jax.grad(result, argnums), *args).peak_bytes`: bytes, or text such as "16GB".
        argnums: the arguments that get a gradient. Of an NNX module, its parameters do.
        target: the card to plan for, as in `memory_report`.

    Returns:
        `fn` itself if it fits, and otherwise a `memconv.memory.Fitted`, which prints its choice.

    Raises:
        BudgetError: nothing that was tried fits. It gives the least peak, and what fills it.

    >>> import jax, jax.numpy as jnp, memconv
    >>> def loss(w, xs):
    ...     return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), jnp.zeros((64, 256)), xs)[0].sum()
    >>> args = jnp.eye(256), jnp.ones((400, 256))
    >>> fitted = fit_in_memory(loss, *args, budget="10MB")
    >>> [memconv.memory_report(jax.grad(f), *args).peak_bytes <= 10e6 for f in (loss, fitted)]
    [False, True]
    """
    function, limit = as_pytree(fn), _budget_bytes(budget)

    def plan(gradient: Callable[..., Any]) -> MemoryReport:
        of_arguments = Partial(gradient, function)
        vars(of_arguments)["__wrapped__"] = function  # Its signature names the arguments in the report.
        return memory_report(of_arguments, *args, target=target)

    plain_gradient = _gradient(lambda fn, *args: fn(*args), argnums)
    if (plain := plan(plain_gradient)).peak_bytes <= limit:
        return fn
    if not plain.temp_bytes:
        raise _too_small(limit, plain)

    # A budget below the arguments and the gradients is searched too, so that the error has the least peak.
    room = max(limit - (plain.peak_bytes - plain.temp_bytes), plain.temp_bytes / 1000)
    positions = argnums if isinstance(argnums, Sequence) else [argnums]
    placer = Placer(fn, [number % len(args) for number in positions], room * _devices(args))

    def gradient(cap: float) -> Callable[..., Any]:
        return _gradient(functools.partial(placer.call, cap), argnums)

    # Tracing once gives the model. Its peak without recomputation, beside XLA's, gives its first scale.
    _flops(target, gradient(math.inf), function, *args)
    scale = min(placer.forms.cheapest(math.inf).schedule.peak / plain.temp_bytes, 1.5 * _devices(args))
    search = trials(placer.forms, lambda cap: plan(gradient(cap)), room, scale * room)
    tried = list(itertools.islice(search, _COMPILES - 1))
    if not (fitting := [trial for trial in tried if trial.report.peak_bytes <= limit]):
        raise _too_small(limit, min(plain, *(trial.report for trial in tried), key=lambda report: report.peak_bytes))
    cap, choice, report = min(fitting, key=lambda trial: trial.choice.price)
    before, after = (_flops(target, form, function, *args) for form in (plain_gradient, gradient(cap)))
    call = functools.partial(placer.call, cap)
    return Fitted(function, report, plain, before, after - before, len(tried) + 1, call, choice)


def _too_small(limit: int, least: MemoryReport) -> BudgetError:
    peak = f"{format_bytes(least.peak_bytes)} ({least.peak_bytes:,} bytes)"
    message = f"the gradient does not fit in {format_bytes(limit)}: the least peak found is {peak}"
    return BudgetError(f"{message}.\n{as_text(least.by_line())}", least)


def _devices(args: Any) -> int:
    """The number of devices that share the arguments. The model counts the bytes on all of them."""
    return max((sharding.mesh.size for sharding in map(named_sharding, Split(args).arrays) if sharding), default=1)
