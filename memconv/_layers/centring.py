"""What makes a similarity, distance or adder layer train like `Conv`.

A raw sum of distances has a mean far larger than its spread, and that mean moves with each update. A centred layer
subtracts it, so that a window of zeros gives 0 and the output has the scale of an ordinary convolution's.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import jax
from jax import lax
from jax.typing import DTypeLike

from memconv import _checks
from memconv._contraction.sums import summing_dtype
from memconv._layers.contrast import as_output
from memconv._layers.conv import ConvLayer, Parameters, ParameterSpec, Shape
from memconv._layers.initial import is_from_data, map_initial


def fan_in(kernel_shape: Shape) -> int:
    return math.prod(kernel_shape[:-1])


def unmarked(parameter: jax.Array) -> jax.Array:
    """`parameter` in the kernel's shape. Fused with this reshape, its gradient would take a buffer of its own."""
    return lax.optimization_barrier(parameter.squeeze(-1))


def filters_of(kernel: jax.Array) -> jax.Array:
    """The filters of a centred distance or adder layer, in the input's units and in float32 or wider.

    A kernel that is initialised and updated like `Conv`'s so gives filters at the scale of normalised inputs. The
    width makes the sums wide too: in half precision, their mean would take the digits that their spread needs.
    """
    return unmarked(kernel).astype(summing_dtype(kernel)) * math.sqrt(fan_in(kernel.shape[:-1]))


def _in_step(x: jax.Array, *parameters: jax.Array) -> tuple[jax.Array, ...]:
    """The arguments. The gradient of `x` waits for those of the parameters, if they are large beside it.

    Otherwise a GPU leaves every layer's last addition to the end, and until then holds all gradients twice.
    """
    if not jax.export.is_symbolic_dim(x.size) and x.size > 8 * parameters[0].size:
        return x, *parameters
    return lax.optimization_barrier((x, *parameters))


class Centred(ConvLayer):
    """A layer with a raw and a centred form. A subclass writes `_raw` and `_centred`.

    The two forms give other outputs for the same numbers, and Flax loads arrays by name alone. So the centred form
    stores one parameter with a last axis of length 1, which travels with the array into any file and back.
    """

    raw: bool | None
    implementation: Any
    _marked: ClassVar[str] = "kernel"

    def _raw(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        raise NotImplementedError

    def _centred(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        """The parameters have the kernel's shape. The result may be wider than `x`."""
        raise NotImplementedError

    def _raw_options(self) -> dict[str, Any]:
        """The options given that only the raw form has."""
        return {}

    def _is_raw(self) -> bool:
        given = [f"{name}={value!r}" for name, value in self._raw_options().items()]
        if self.raw is None:
            return bool(given)
        if not _checks.flag("raw", self.raw) and given:
            raise ValueError(f"{type(self).__name__} has no centred form with {given[0]}, got raw=False")
        return bool(self.raw)

    def _settle(self) -> None:
        self.raw = self._is_raw()

    def _parameter_specs(self, kernel_shape: Shape) -> dict[str, ParameterSpec]:
        specs = self._unmarked_specs(kernel_shape)
        if self._is_raw():
            return specs
        init = specs[self._marked].init
        # A kernel holds filters divided by √fan_in.
        scale = fan_in(kernel_shape) ** -0.5 if self._marked == "kernel" and is_from_data(init) else 1

        def marked(key: jax.Array, shape: Shape, dtype: DTypeLike) -> Any:
            return map_initial(lambda value: (value * scale)[..., None], init(key, shape[:-1], dtype))

        return specs | {self._marked: ParameterSpec(marked, (*kernel_shape, 1))}

    def _unmarked_specs(self, kernel_shape: Shape) -> dict[str, ParameterSpec]:
        return super()._parameter_specs(kernel_shape)

    def _check_stored(self, shapes: Mapping[str, Shape], kernel_shape: Shape) -> None:
        name, shape, raw = self._marked, shapes.get(self._marked), self._is_raw()
        if shape == ((*kernel_shape, 1) if raw else kernel_shape):
            saved_by = "a centred layer" if raw else "a layer with raw=True, or by memconv 0.1"
            raise ValueError(
                f"{name}.shape={shape} is that of parameters saved by {saved_by}, which would give other outputs in "
                f"this {type(self).__name__}. Build the layer with raw={not raw} to use them"
            )

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        if self._is_raw():
            return self._raw(x, params, **options)
        return as_output(self._centred(x, params, **options), x.dtype)

    def _keeping_arguments[F: Callable[..., Any]](self, fn: F) -> F:
        """`fn(x, *parameters)`, whose backward pass derives filters from those again. It needs no sum again."""
        if self.implementation == "reference":
            return fn
        return cast(F, lambda *arrays: jax.checkpoint(fn)(*_in_step(*arrays)))
