"""Who competes, and on which work. Nothing here imports an optional library."""

import dataclasses
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Literal

from benchmarks.program import Program
from benchmarks.work import Conv, Loop, Step, Tied, Work
from memconv.symmetry import Circulant, Toeplitz

Role = Literal["ours", "exact", "kernel", "inexact", "scale", "reference"]


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a piece of work.

    Attributes:
        name: what `--contenders` matches.
        title: its name in the tables.
        builder: "module:function", from a piece of work to a `Program`.
        role: an "exact" peer and a hand-written "kernel" must pass the check. An "inexact" peer is timed whatever its
            error. "scale" does the ordinary layer's work instead, and is no rival.
        applies: whether it can do a piece of work at all.
        needs: the modules that must be installed.
        slow_on: the platforms on which, for work of many terms, another form in its library is faster.
        platforms: those that it runs on.
        forward_only: whether it has no gradients. Its forward pass then stands against both of memconv's.
    """

    name: str
    title: str
    builder: str
    role: Role = "exact"
    applies: Callable[[Work], bool] = bool
    needs: tuple[str, ...] = ()
    slow_on: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ("cpu", "gpu")
    forward_only: bool = False

    @property
    def installed(self) -> bool:
        return all(importlib.util.find_spec(module) for module in self.needs)

    @property
    def module(self) -> str:
        return self.builder.partition(":")[0]

    def __getstate__(self) -> dict[str, object]:
        """A worker needs no `applies`, and a lambda cannot be sent to one."""
        return vars(self) | {"applies": bool}

    def build(self, work: Work) -> Program:
        if self.role == "scale" and isinstance(work, Conv | Tied | Step):
            work = work.ordinary()
        return pkgutil.resolve_name(self.builder)(work)


def _layers(work: Work) -> list[Conv]:
    """The similarity, distance and adder layers of `work`."""
    layers = work.layers().values() if isinstance(work, Step) else [work]
    return [layer for layer in layers if isinstance(layer, Conv) and layer.op != "ordinary"]


def _all_layers(test: Callable[[Conv], bool]) -> Callable[[Work], bool]:
    return lambda work: bool(_layers(work)) and all(map(test, _layers(work)))


def _is_built_in(layer: Conv) -> bool:
    return layer.op != "custom"


def _has_gradients_by_hand(work: Work) -> bool:
    return all(map(_is_built_in, _layers(work)))


def _by_autodiff(work: Work) -> bool:
    """AdderNet's gradients are not its formula's, so autodiff cannot give them."""
    return all(layer.op != "adder" for layer in _layers(work))


def _has_diagonals(work: Work) -> bool:
    return isinstance(work, Tied) and isinstance(work.symmetry, Circulant | Toeplitz)


def _is_squared(layer: Conv) -> bool:
    return layer.metric in ("l2", "squared_l2")


def _on_series(name: str, title: str, metrics: tuple[str, ...]) -> Contender:
    def applies(work: Work) -> bool:
        return isinstance(work, Conv) and work.reduce == "min" and work.metric in metrics and work.x_shape[2:] == (1,)

    builder = f"benchmarks.contenders.series_peers:with_{name}"
    return Contender(name, title, builder, applies=applies, needs=(name,), platforms=("cpu",), forward_only=True)


_JAX, _TORCH, _BOTH = "benchmarks.contenders.jax_peers", "benchmarks.contenders.torch_peers", ("cpu", "gpu")

OURS = Contender("memconv", "memconv", "benchmarks.contenders.ours:build", "ours")
REFERENCE = Contender("reference", "float64 reference", f"{_JAX}:reference", "reference")
CONTENDERS = (
    OURS,
    Contender("jax-plain", "plain JAX", f"{_JAX}:plain", applies=_by_autodiff, slow_on=("cpu",)),
    Contender("jax-checkpoint", "jax.checkpoint", f"{_JAX}:checkpointed", applies=_by_autodiff, slow_on=_BOTH),
    Contender("jax-custom-vjp", "JAX custom_vjp", f"{_JAX}:by_hand", applies=_all_layers(_is_built_in)),
    Contender(
        "torch-eager",
        "PyTorch eager",
        f"{_TORCH}:eager",
        applies=_has_gradients_by_hand,
        needs=("torch",),
        slow_on=_BOTH,
    ),
    Contender("torch-compile", "torch.compile", f"{_TORCH}:compiled", applies=_has_gradients_by_hand, needs=("torch",)),
    Contender(
        "torch-compile-plain",
        "torch.compile, autograd",
        f"{_TORCH}:compiled_plain",
        # PyTorch gives |d| the derivative 0 at 0, and in bfloat16 enough differences are 0 for that to show.
        # For a distance it writes out every term, and is ten times slower than the form above.
        applies=_all_layers(lambda layer: layer.op in ("similarity", "custom") and layer.dtype == "float32"),
        needs=("torch",),
        slow_on=_BOTH,
    ),
    Contender(
        "torch-cdist",
        "torch.cdist",
        f"{_TORCH}:cdist",
        applies=_all_layers(lambda layer: layer.op in ("distance", "adder")),
        needs=("torch",),
        slow_on=_BOTH,
    ),
    Contender(
        "triton",
        "Triton kernel",
        "benchmarks.contenders.triton_peer:build",
        "kernel",
        _all_layers(lambda layer: layer.op in ("similarity", "adder") and layer.groups == 1),
        needs=("torch", "triton"),
        platforms=("gpu",),
    ),
    Contender("jax-fft", "JAX FFT", f"{_JAX}:by_fft", applies=_has_diagonals),
    Contender("torch-fft", "PyTorch FFT", f"{_TORCH}:by_fft", applies=_has_diagonals, needs=("torch",)),
    _on_series("stumpy", "STUMPY, forward only", ("l2",)),
    _on_series("aeon", "aeon, forward only", ("l1", "l2")),
    Contender("expanded", "expanded square", f"{_JAX}:expanded", "inexact", _all_layers(_is_squared)),
    Contender(
        "expanded-conv",
        "expanded square, by convolutions",
        f"{_JAX}:expanded_by_convolutions",
        "inexact",
        _all_layers(lambda layer: _is_squared(layer) and not (layer.per_channel or layer.reduce or layer.groups > 1)),
    ),
    Contender("ordinary", "ordinary layer", f"{_JAX}:plain", "scale", lambda work: not isinstance(work, Loop)),
)
