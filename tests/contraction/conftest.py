"""Runs a test once for each implementation. Without a GPU, the real kernels run in interpret mode."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.cards import current_card, why_unsupported


@pytest.fixture
def kernels():
    if reason := why_unsupported(current_card(), jnp.float32):
        pytest.skip(reason)
    if jax.default_backend() == "gpu":
        yield
        return
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # Memory that no kernel wrote reads as NaN, and a read out of bounds raises.
    with plgpu.force_gpu_interpret_mode(
        plgpu.InterpretGPUParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    ):
        jax.config.update("jax_disable_most_optimizations", True)  # Compiling the interpreter takes most of the time.
        yield
        jax.config.update("jax_disable_most_optimizations", False)


def _ready(request):
    if request.param == "pallas":
        request.getfixturevalue("kernels")
    if request.param == "cpu" and jax.default_backend() != "cpu":
        pytest.skip("the default device is no CPU")
    return request.param


@pytest.fixture(params=["reference", "xla", "cpu", "pallas"])
def implementation(request):
    return _ready(request)


@pytest.fixture(params=["xla", "cpu", "pallas"])
def fused(request):
    return _ready(request)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched."""
    from pallas_kernels import skeleton

    names, launch = set(), skeleton.launch
    monkeypatch.setattr(skeleton, "launch", lambda name, *rest: names.add(name) or launch(name, *rest))
    return names
