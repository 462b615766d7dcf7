"""The Pallas back end: hands windowed sums to `pallas_kernels`.

Importing Mosaic takes a second, which a CPU never needs, so the kernels are imported where they are called.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from memconv._contraction.blocks import in_blocks
from memconv._contraction.formula import Formula
from memconv._contraction.rewrites import REWRITES
from memconv._contraction.simplify import zero_without_outputs
from memconv._contraction.sums import INPUTS, OUTPUTS, Fold, Operands, Pullback, State, Sum
from pallas_kernels import tiles
from pallas_kernels.cards import Card, announced
from pallas_kernels.geometry import Geometry
from pallas_kernels.work import Work

# Nothing in a block may outgrow the kernels' 32-bit indices.
_LARGEST_ARRAY = 2**30
# A gradient onto fewer channels would leave its tiles empty.
_FEWEST_CHANNELS = 6
# The most instructions of a term whose gradients fit into the registers together.
_SHORT_TERM = 8

# What Mosaic lowers, with about the instructions that it takes if not one.
_NATIVE = dict.fromkeys(("add", "and", "convert_element_type", "eq", "ge", "gt", "le", "lt", "max", "min", "mul"), 1)
_NATIVE |= dict.fromkeys(("ne", "not", "or", "select_n", "shift_left", "shift_right_arithmetic", "sub", "xor"), 1)
_NATIVE |= {"shift_right_logical": 1, "abs": 0, "bitcast_convert_type": 0, "neg": 0, "round": 4, "div": 10}
_NATIVE |= {"exp": 4, "exp2": 4, "log": 4, "rsqrt": 4, "sqrt": 4, "cos": 40, "sin": 40}


def why_not(term: Formula) -> str | None:
    """Why the kernels cannot compute `term`, or None if they can."""
    op = term.missing(_NATIVE, REWRITES)
    return f"the kernels have no {op.name}, which the term uses at {op.source}" if op else None


@dataclasses.dataclass(frozen=True)
class Kernels:
    card: Card
    interpret: Any
    scales = True

    def shares_a_pass(self, job: Sum, operands: Operands) -> bool:
        """Whether one kernel should take all the gradients of a shared sum."""
        if job.window.mode != "constant" or not _can_index(*operands.flat):
            return False
        if _scatters(job, operands):
            return True
        (x, *_), (*_, channels, features) = operands.inputs, operands.kernels[0].shape
        simple = job.shared == len(operands.outputs) == 1 and self._work(job).instructions <= _SHORT_TERM
        resident = len(operands.kernels) + len(job.dtypes) - 1
        return simple and tiles.shares_a_pass(len(x), channels, features // job.window.groups, resident)

    def run(self, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        x, features = operands.inputs[0], operands.kernels[0].shape[-1]
        positions = _LARGEST_ARRAY // max(x.shape[-1] * math.prod(job.window.strides), features)
        if job.shared:
            return self._call(functools.partial(self._run_block, job), operands)
        return self._call(lambda operands: list(in_blocks(self._run_block, job, operands, positions)), operands)

    def _run_block(self, job: Sum, operands: Operands) -> Sequence[jax.Array]:
        from pallas_kernels import both_sums, kernel_sums, position_sums, scattering

        count = len(job.dtypes)
        if job.window.has_zeros and (not job.shared or _scatters(job, operands)):
            # The ones that mark the inside of the input: where no padding is written, a kernel knows that by itself.
            operands = operands._replace(inputs=tuple(None if a.dtype == jnp.int8 else a for a in operands.inputs))
        with self._tracing():
            if job.onto == OUTPUTS:
                return position_sums.sum_onto_outputs(self._work(job), *operands, job.dtypes)
            if _scatters(job, operands):  # That kernel takes the inputs' values first.
                first = job.shared or count
                term = job.term.computing(job.term.results[-first:] + job.term.results[:-first])
                sums = scattering.scatter(
                    self._work(dataclasses.replace(job, term=term)), *operands, (first, 0, count - first)
                )
                return job.finished(sums[first:] + sums[:first])
            if job.shared:
                return job.finished(both_sums.sum_onto_both(self._work(job), *operands, count - 1))
            launch = position_sums.sum_onto_inputs if job.onto == INPUTS else kernel_sums.sum_onto_kernels
            return launch(self._work(job), *operands, job.dtypes)

    def fold(self, fold: Fold, job: Sum, operands: Operands, valid: jax.Array, rate: jax.Array) -> State | None:
        """None if the arrays are too large for the kernels' indices."""
        from pallas_kernels import folding

        def appended(rate: State, state: State, found: State) -> State:
            return fold.append(rate[0], state, fold.lift(job.finished(found[:1])[0], found[1]))

        def states(operands: Operands, valid: jax.Array, rate: jax.Array) -> State:
            with self._tracing():
                dtypes = [rate.dtype], fold.dtypes(rate.dtype), [rate.dtype, jnp.int32]
                append = self._native(Formula.of(appended, dtypes))
                return tuple(folding.fold_positions(self._work(job), *operands, valid, rate, fold.start, append))

        if not _can_index(*operands.flat):
            return None
        return fold.reduce(rate, self._call(states, operands, valid, rate), 1)

    def unfolded(self, job: Sum, operands: Operands) -> Any:
        """The results that a fold would reduce."""
        from pallas_kernels import position_sums

        def results(operands: Operands) -> list[jax.Array]:
            with self._tracing():
                return position_sums.sum_onto_outputs(self._work(job), *operands[:2], (), job.dtypes, operands.outputs)

        result = jax.ShapeDtypeStruct(job.shape(operands), *job.dtypes)
        return self._call(results, operands) if _can_index(result, *operands.flat) else None

    def over_windows(self, job: Sum, operands: Operands, recipe: Any, count: int) -> Any:
        """See `window_statistics.over_windows`. The term of `job` stands for the longest of the recipe's."""
        from pallas_kernels import window_statistics

        def results(x: jax.Array) -> list[jax.Array]:
            with self._tracing():
                return window_statistics.over_windows(self._work(job), x, recipe, count)

        return self._call(results, *operands.inputs) if _can_index(*operands.inputs) else None

    def pull_back(self, job: Sum, operands: Operands, pullback: Pullback, valid: jax.Array, each: State) -> Any:
        """The gradients over each example's `valid` positions. `each` are the further arguments of the cotangent."""
        from pallas_kernels import scattering

        def gradients(operands: Operands, valid: jax.Array, each: State) -> list[jax.Array]:
            with self._tracing():
                works = self._work(job), self._work(dataclasses.replace(job, term=pullback.term, onto=INPUTS))
                dtypes = [jnp.float32] * (1 + len(each))
                cotangent = self._native(Formula.of(lambda values: [pullback.cotangent(*values)], [dtypes]))
                return scattering.pull_back(*works, *operands, valid, cotangent, each, pullback.counts)

        return self._call(gradients, operands, valid, each) if _can_index(*operands.flat, *each) else None

    def pull_back_at(
        self, job: Sum, operands: Operands, pullback: Pullback, starts: jax.Array, each: State, wrap: Any
    ) -> Any:
        """The gradients over one window of each example and filter: see `scattering.scatter_at`."""
        from pallas_kernels import scattering

        def gradients(x: jax.Array, kernel: jax.Array, starts: jax.Array, each: State) -> list[jax.Array]:
            with self._tracing():
                work = self._work(dataclasses.replace(job, term=pullback.term))
                return scattering.scatter_at(work, x, kernel, starts, pullback.cotangent(*each), wrap)

        return self._call(gradients, *operands.flat, starts, each) if _can_index(*operands.flat) else None

    def _native(self, formula: Formula) -> Formula:
        return formula.rewritten(_NATIVE.keys() - self.card.stand_ins.keys(), {**REWRITES, **self.card.stand_ins})

    def _work(self, job: Sum) -> Work:
        w, term = job.window, job.term if job.onto == OUTPUTS else zero_without_outputs(job.term)
        term = self._native(term)
        # The card's own sine is right near 0 alone, and an exact term must be computed alike in every kernel.
        approximate = not job.exact and not {"sin", "cos"} & {op.name for op in term.ops}
        term = term.unfused if job.exact else term
        instructions = sum(_NATIVE.get(op.name, 0) for op in term.ops if len(op.groups) > 1 or op.groups == {INPUTS})
        geometry = Geometry(w.shape, w.input_shape, w.output_shape, w.strides, w.dilation, w.low_pads, w.groups)
        return Work(
            term,
            max(instructions, 1),
            geometry,
            self.card,
            self.interpret,
            job.combine,
            approximate,
            job.scale,
            job.rooted,
        )

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with jax.enable_x64(False), announced(self.card):
            yield

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if not self.interpret:
            return fn(*args)
        # The interpreter has side effects, which jax.checkpoint and shard_map refuse. A callback keeps them to itself.
        return jax.pure_callback(jitted := jax.jit(fn), jitted.eval_shape(*args), *args)


def _can_index(*arrays: Any) -> bool:
    return max(a.size for a in arrays) <= _LARGEST_ARRAY


def _scatters(job: Sum, operands: Operands) -> bool:
    """Whether the inputs' gradient is better taken from each tile of the outputs, which reads them once in place."""
    *_, channels, features = operands.kernels[0].shape
    thin = channels < _FEWEST_CHANNELS and features // job.window.groups >= 4 * channels
    return thin and (job.onto == INPUTS or job.shared > 0)
