"""What every convolution layer does, whichever Flax API holds its parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from memconv._window import Ints, Padding, Window, is_integer, per_axis, positive_integer, window_shape

Initializer = Callable[..., Any]
Parameters = dict[str, jax.Array]
Shape = tuple[int, ...]

_LONG_AXIS = 2**31  # Longer than any window: stands in for the input while there is none.


class ParameterSpec(NamedTuple):
    """How a parameter is made: `init(key, shape, param_dtype)`."""

    init: Initializer
    shape: Shape


class ConvLayer:
    """The meaning of `Conv`'s arguments, for the `ConvBase` of `memconv.nnx` and of `memconv.linen`.

    Those two declare the arguments and store the parameters. A kind of layer is a subclass of this class that defines
    `_convolve`, and `_parameter_specs` if it has more than a kernel and a bias. Its own options are the keyword-only
    fields of a dataclass. Mixed into either `ConvBase`, it is a layer of that API.
    """

    kernel_size: int | Sequence[int]
    strides: Ints
    padding: Padding
    input_dilation: Ints
    kernel_dilation: Ints
    feature_group_count: int
    use_bias: bool
    mask: jax.Array | None
    precision: lax.PrecisionLike
    kernel_init: Initializer
    bias_init: Initializer
    conv_general_dilated: Callable[..., Any] | None

    def _parameter_specs(self, kernel_shape: Shape) -> dict[str, ParameterSpec]:
        """The parameters by name, in the order in which they draw keys. `kernel_shape` is an ordinary kernel's."""
        specs = {"kernel": ParameterSpec(self.kernel_init, kernel_shape)}
        if self.use_bias:
            specs["bias"] = ParameterSpec(self.bias_init, kernel_shape[-1:])
        return specs

    def _convolve(self, x: jax.Array, params: Parameters, **options: Any) -> jax.Array:
        """The output without its bias. `options` are the window's four keywords, and those of the call."""
        raise NotImplementedError

    def _check_stored(self, shapes: Mapping[str, Shape], kernel_shape: Shape) -> None:
        """Called before each use with the parameters' shapes, which may have been loaded from another layer."""

    def _settle(self) -> None:
        """Called before an NNX layer forgets its initialisers."""

    def _add_bias(self, y: jax.Array, bias: jax.Array) -> jax.Array:
        return y + lax.broadcast_to_rank(bias, y.ndim)

    def _check_mask(self, mask_shape: Shape, kernel_shape: Shape) -> None:
        """Called if there is a mask. A layer that applies it in `_convolve` overrides this."""
        raise ValueError(
            f"{type(self).__name__} takes no mask, got mask.shape={mask_shape}. "
            "SimilarityConv does: its weights can leave an entry out of the sum"
        )

    def _window_options(self) -> dict[str, Any]:
        names = ("strides", "padding", "kernel_dilation", "feature_group_count")
        return {name: getattr(self, name) for name in names}

    def _checked_kernel_shape(self, in_features: int, out_features: int) -> Shape:
        """`(*window, in_features // groups, out_features)`, after checking each argument that needs no input."""
        window = window_shape("kernel_size", self.kernel_size)
        groups = positive_integer("feature_group_count", self.feature_group_count)
        if in_features % groups or out_features % groups:
            raise ValueError(
                f"feature_group_count={groups} must divide both the {in_features} input features "
                f"and the {out_features} output features"
            )
        shape = (*window, in_features // groups, out_features)
        try:
            Window.of((*(_LONG_AXIS for _ in window), in_features), shape, **self._window_options())
        except ValueError as error:
            if not is_integer(self.kernel_size):
                raise
            hint = f"An integer kernel_size means a 1-D window; for images use kernel_size={window * 2}"
            raise ValueError(f"{error}. {hint}") from None
        if max(self._input_dilation()) > 1 and isinstance(self.padding, str):
            raise ValueError(
                f"input_dilation={self.input_dilation!r} needs padding as numbers, as in Flax's Conv, "
                f"got padding={self.padding!r}"
            )
        if self.conv_general_dilated not in (None, lax.conv_general_dilated):
            raise ValueError(
                f"{type(self).__name__} cannot use another convolution function, "
                f"got conv_general_dilated={self.conv_general_dilated!r}"
            )
        if self.precision is not None:
            jax.eval_shape(lambda: jnp.dot(jnp.ones(1), jnp.ones(1), precision=self.precision))  # JAX's own check
        if self.mask is not None:
            self._check_mask(jnp.shape(self.mask), shape)
        return shape

    def _input_dilation(self) -> Shape:
        return per_axis("input_dilation", self.input_dilation, len(window_shape("kernel_size", self.kernel_size)))

    def _input_features(self, inputs: ArrayLike) -> int:
        """The number of channels of `inputs`, after checking that it has the axes that the window needs."""
        shape, rank = jnp.shape(inputs), len(window_shape("kernel_size", self.kernel_size))
        if len(shape) <= rank or shape[-1] == 0:
            raise ValueError(
                f"inputs must have shape (*batch, *spatial, channels) with {rank} spatial axes to match "
                f"kernel_size={self.kernel_size!r}, and at least one channel, got inputs.shape={shape}"
            )
        return shape[-1]

    def _forward(self, x: jax.Array, params: Parameters, **call_options: Any) -> jax.Array:
        """The layer's output, from an input and parameters that already have the type of the computation."""
        dilation = self._input_dilation()
        if max(dilation) > 1:
            gaps = (*(0,) * (x.ndim - len(dilation) - 1), *(d - 1 for d in dilation), 0)
            x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, gap) for gap in gaps])
        y = self._convolve(x, params, **self._window_options(), **call_options)
        return self._add_bias(y, params["bias"]) if "bias" in params else y
