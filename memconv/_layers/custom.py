"""The options and parameters of a layer with the user's own term, for both Flax APIs."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from memconv import _checks
from memconv._contraction.backend import Implementation
from memconv._contraction.sums import Combine, summing_dtype
from memconv._layers.contrast import as_output, contrast, less
from memconv._layers.conv import ConvLayer, Initializer, Parameters, ParameterSpec, Shape
from memconv._ops.custom import custom_conv

Start = Initializer | float | None
Declaration = Start | tuple[Start, Literal["kernel", "filter", "scalar"]]

_COMBINATIONS: dict[str, Callable[..., jax.Array]] = {
    "sum": jnp.sum,
    "max": jnp.max,
    "min": jnp.min,
    "logsumexp": jax.nn.logsumexp,
}


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Custom(ConvLayer):
    """Calls `custom_conv`."""

    term: Callable[..., ArrayLike]
    params: Mapping[str, Declaration] | Sequence[tuple[str, Declaration]] | None = None
    combine: Combine = "sum"
    raw: bool = True
    implementation: Implementation = "auto"

    def _parameter_specs(self, kernel_shape: Shape) -> dict[str, ParameterSpec]:
        declared: Any = {"kernel": None} if self.params is None else self.params
        if isinstance(declared, Sequence) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in declared):
            declared = dict(declared)
        if not isinstance(declared, Mapping) or not declared:
            raise TypeError(f"params must map each of the term's parameters to an initialiser, got params={declared!r}")
        specs = {name: self._declared(name, entry, kernel_shape) for name, entry in declared.items()}
        if specs[first := next(iter(specs))].shape != kernel_shape:
            raise ValueError(f"the first of params must have the kernel's shape, got {first}={declared[first]!r}")
        if self.combine != "sum" and max(self._input_dilation()) > 1:
            raise ValueError(f"input_dilation needs combine='sum', got combine={self.combine!r}")
        return specs | {name: spec for name, spec in super()._parameter_specs(kernel_shape).items() if name == "bias"}

    def _declared(self, name: str, entry: Any, kernel_shape: Shape) -> ParameterSpec:
        fields = {field.name for field in dataclasses.fields(self)} - {"kernel"}
        if not str(name).isidentifier() or name in {"bias", "kernel_shape", *fields} or hasattr(type(self), name):
            raise ValueError(f"params needs names that the layer does not use itself, got {name!r}")
        shapes = {"kernel": kernel_shape, "filter": kernel_shape[-1:], "scalar": ()}
        init, shape = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, "kernel")
        _checks.one_of(f"the shape of {name}", shape, shapes)
        init = jax.nn.initializers.constant(float(init)) if isinstance(init, numbers.Real) else init
        if not callable(init) and (init is not None or shape != "kernel"):
            raise TypeError(f"params must give an initialiser or a number, or that and a shape, got {name}={entry!r}")
        return ParameterSpec(init or self.kernel_init, shapes[shape])

    def _settle(self) -> None:
        self.params = None

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        arrays = [array for name, array in params.items() if name != "bias"]
        options |= {"combine": self.combine, "implementation": self.implementation}
        if _checks.flag("raw", self.raw):
            return custom_conv(self.term, x, *arrays, **options)

        @jax.checkpoint
        def at_zero(first: jax.Array, *others: jax.Array) -> jax.Array:
            terms = self.term(jnp.zeros_like(first), first, *(jnp.broadcast_to(a, first.shape) for a in others))
            return _COMBINATIONS[self.combine](jnp.broadcast_to(terms, first.shape), tuple(range(first.ndim - 1)))

        arrays = [array.astype(summing_dtype(array)) for array in arrays]
        y = less(custom_conv(self.term, x, *arrays, **options), at_zero(*arrays))
        return as_output(contrast(y, self.feature_group_count), x.dtype)
