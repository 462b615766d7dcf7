"""A ResNet described by plain values: the `[model]` section of a config."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

import jax
from flax import nnx
from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

import memconv.nnx
from memconv import policies
from memconv._contraction.backend import Implementation
from memconv.models._errors import UnreadableError
from memconv.models._resnet import ResNet, ResNet18, ResNet50

_METRICS = {"similarity": ("l1", "squared_l2"), "distance": ("l2", "l1", "squared_l2")}
_P4_SIZE = 4

_Layer = Literal["similarity", "distance", "adder", "mirror", "p4", "ordinary"]
_ImportPath = Annotated[str, Field(pattern=r"^\w+(\.\w+)*[.:]\w+(\.\w+)*$")]


def import_layer(path: str) -> Callable[..., Any]:
    """The class at `module:Class`, installed or in the working folder.

    This runs the module, so the path must come from the user.
    """
    sys.path.append("")  # Last and briefly: no other import may find a file that came with a run or a data set.
    try:
        layer = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UnreadableError(f"{path}: cannot import this layer: {error}") from error
    finally:
        del sys.path[-1 - sys.path[::-1].index("")]
    if not callable(layer):
        raise UnreadableError(f"{path}: must be a class that is built like flax.nnx.Conv, got {type(layer).__name__}")
    return layer


class _ExpandedConv(memconv.nnx.SymmetricConv):
    """The plain formula of a tied layer: it expands the kernel, and autodiff keeps it."""

    def _convolve(self, x: jax.Array, params: Any, **options: Any) -> jax.Array:
        kernel = self._stored_symmetry().expand(params["free"], self.kernel_shape)
        axes = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x.reshape(-1, *x.shape[-3:]), kernel, options["strides"], "SAME", None, None, axes
        )
        return y.reshape(*x.shape[:-3], *y.shape[1:])


class ModelSpec(BaseModel):
    """Which ResNet to build. Its fields are the keys of a config's `[model]` section.

    >>> from flax import nnx
    >>> model = ModelSpec(conv="ordinary", width=4, blocks=(1,)).build(channels=1, classes=10, rngs=nnx.Rngs(0))
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    conv: _Layer | _ImportPath = Field(
        default="similarity",
        description="The layer: `similarity`, `distance`, `adder`, `mirror`, `p4`, `ordinary`, or `module:Class`.",
    )
    raw: bool = Field(default=False, description="Whether similarity, distance and adder outputs stay uncentred.")
    metric: Literal["auto", "l1", "l2", "squared_l2"] = Field(
        default="auto", description="The term of a similarity (auto is l1) or of a distance (auto is l2)."
    )
    implementation: Implementation = Field(
        default="auto",
        description="The back end of similarity, distance and adder layers; reference is any layer's plain formula.",
    )
    width: StrictInt = Field(
        default=64, gt=0, le=8192, description="Channels of the first stage; each later one doubles them."
    )
    block: Literal["basic", "bottleneck"] = Field(
        default="basic", description="The residual block of a ResNet-18, or of a ResNet-50."
    )
    blocks: tuple[Annotated[StrictInt, Field(gt=0, le=256)], ...] = Field(
        default=(2, 2, 2, 2), min_length=1, max_length=8, description="The number of residual blocks in each stage."
    )
    stem: Literal["small", "imagenet"] = Field(
        default="small", description="The first layer: 3×3, or for large images 7×7 with a stride and a max pool."
    )
    padding: Literal["SAME", "even"] = Field(
        default="SAME", description="Strided layers pad more at the end, or evenly as PyTorch's ResNets do."
    )
    split_signs: bool = Field(
        default=False, description="Whether the first layer takes positive and negative inputs as separate channels."
    )
    dtype: Literal["float32", "bfloat16"] = Field(
        default="float32", description="The type of the activations. Parameters and sums stay in float32."
    )
    policy: Literal[
        "none", "save_nothing", "save_layer_outputs", "offload_layer_outputs", "save_all_but_expanded_weights"
    ] = Field(
        default="none", description="The checkpoint policy of each block, from memconv.policies. Gradients stay exact."
    )
    compress: Literal["none", "bfloat16", "float16", "int8"] = Field(
        default="none",
        description="The form in which activations wait for the backward pass. Gradients become approximate.",
    )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        metrics = ("auto", *_METRICS.get(self.conv, ()))
        if self.metric not in metrics:
            raise ValueError(f"with conv={self.conv!r}, metric must be one of {metrics}, got metric={self.metric!r}")
        if self.is_own and self.implementation != "auto":
            raise ValueError(f"conv={self.conv!r} chooses its own back end, got implementation={self.implementation!r}")
        if self.conv == "p4" and self.width % _P4_SIZE:
            raise ValueError(f"with conv='p4', width must be a multiple of {_P4_SIZE}, got width={self.width}")
        if self.policy == "offload_layer_outputs" and self.compress != "none":
            raise ValueError(f"choose either policy={self.policy!r} or compress={self.compress!r}, not both")
        return self

    @property
    def is_own(self) -> bool:
        """Whether `conv` is the import path of a user's layer."""
        return self.conv not in get_args(_Layer)

    def build(self, channels: int, classes: int, *, rngs: nnx.Rngs, conv: Callable[..., Any] | None = None) -> ResNet:
        """The network, for images of `channels` channels and `classes` classes.

        A layer of the user's is imported, unless `conv` gives its class.
        """
        return (ResNet18 if self.block == "basic" else ResNet50)(
            **({"conv": conv} if conv else self.layers()),
            width=self.width,
            classes=classes,
            channels=channels,
            blocks=self.blocks,
            stem=self.stem,
            padding=self.padding,
            split_signs=self.split_signs,
            dtype=self.dtype,
            policy=None if self.policy == "none" else policies.named(self.policy),
            compress=None if self.compress == "none" else self.compress,
            rngs=rngs,
        )

    def layers(self) -> dict[str, Any]:
        """The arguments of `ResNet` that choose its layers."""
        options: dict[str, Any] = {"implementation": self.implementation, "raw": self.raw}
        if self.metric != "auto":
            options["metric"] = self.metric
        if self.raw and self.conv in ("distance", "adder"):
            # These filters are compared with activations, so they start at the activations' scale.
            options["kernel_init"] = nnx.initializers.normal(1.0)
        tied = _ExpandedConv if self.implementation == "reference" else memconv.nnx.SymmetricConv
        match self.conv:
            case "similarity":
                return {"conv": functools.partial(memconv.nnx.SimilarityConv, **options)}
            case "distance":
                return {"conv": functools.partial(memconv.nnx.DistanceConv, **options)}
            case "adder":
                adder = functools.partial(memconv.nnx.AdderConv, **options)
                return {"conv": adder, "stem_conv": nnx.Conv if self.raw else adder}
            case "mirror":
                return {"conv": functools.partial(tied, symmetry=memconv.symmetry.Mirror((1,)))}
            case "p4":
                return {
                    "conv": functools.partial(tied, symmetry=memconv.symmetry.P4(lift=False)),
                    "stem_conv": functools.partial(tied, symmetry=memconv.symmetry.P4(lift=True)),
                    "norm": functools.partial(memconv.nnx.GroupBatchNorm, group_size=_P4_SIZE),
                    "group_size": _P4_SIZE,
                }
            case "ordinary":
                return {"conv": nnx.Conv}
            case path:
                return {"conv": import_layer(path)}
