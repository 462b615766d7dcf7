"""A peer with hand-written Triton kernels, called through jax-triton."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
import triton

from benchmarks.contenders import formulas, triton_kernels
from benchmarks.contenders.formulas import Function
from benchmarks.contenders.jax_peers import JAX
from benchmarks.contenders.jax_program import JaxProgram
from benchmarks.work import Conv, Inputs, Work

# Enough programs to fill an H100's multiprocessors several times, where splitting a sum can give them.
_PROGRAMS = 1024
# XLA assembles the kernels, perhaps with an older ptxas than the one that Triton would write for.
_OPTIONS = {"ptx_version": 88, "enable_fp_fusion": True}


def _launch(kernel: Any, *arrays: jax.Array, outputs: list[jax.Array], grid: Any, **constants: Any) -> list[jax.Array]:
    """Runs `kernel`, which adds to zeroed arrays like `outputs`."""
    out_type = [jax.ShapeDtypeStruct(output.shape, jnp.float32) for output in outputs]
    zeroed = tuple(range(len(outputs)))
    return jax_triton.triton_call(
        *arrays,
        kernel=kernel,
        out_type=out_type,
        grid=grid,
        zeroed_outputs=zeroed,
        backend_options=_OPTIONS,
        **constants,
    )


def _grid(rows: int, columns: int, summed: int) -> tuple[Any, int]:
    """A program for each tile and each part of the sum, and the length of such a part."""
    parts = max(1, min(_PROGRAMS // math.ceil(rows * columns / 64**2), summed // 32))
    part = triton.cdiv(summed, parts)
    parts = triton.cdiv(summed, part)
    return lambda meta: (triton.cdiv(columns, meta["COLUMNS"]), triton.cdiv(rows, meta["ROWS"]), parts), part


def _addresses(layer: Conv) -> tuple[np.ndarray, np.ndarray]:
    """Value k of window n lies at `starts[n] + offsets[k]` in the padded input, laid out channels first."""
    geometry = layer.geometry
    padded = (layer.channels, layer.batch, *geometry.padded_shape)
    example, *position = np.indices((layer.batch, *geometry.output_shape))
    *tap, channel = np.indices((*layer.window, layer.channels))
    starts = np.ravel_multi_index((0, example, *(p * layer.stride for p in position)), padded)
    return starts.ravel().astype(np.int32), np.ravel_multi_index((channel, 0, *tap), padded).ravel().astype(np.int32)


def conv(layer: Conv) -> Function:
    starts, offsets = _addresses(layer)
    sizes = {"N": len(starts), "K": len(offsets), "F": layer.features}
    constants = sizes | {"TERM": "adder" if layer.op == "adder" else layer.metric}

    def run(kernel: Any, axes: str, arrays: tuple[jax.Array, ...], outputs: list[Any]) -> list[jax.Array]:
        grid, part = _grid(*(sizes[axis] for axis in axes))
        tables = jnp.asarray(starts), jnp.asarray(offsets)
        return _launch(kernel, *tables, *arrays, outputs=outputs, grid=grid, PART=part, **constants)

    @jax.custom_vjp
    def contract(x: jax.Array, compared: jax.Array, weights: jax.Array) -> jax.Array:
        sums = jax.ShapeDtypeStruct((len(starts), layer.features), jnp.float32)
        return run(triton_kernels.sums, "NFK", (x, compared, weights), [sums])[0]

    def backward(arrays: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array | None, ...]:
        x, compared, weights = arrays
        (d_x,) = run(triton_kernels.input_gradient, "KNF", (x, compared.T, weights.T, g.T), [x])
        d_filters = run(triton_kernels.filter_gradients, "KFN", (*arrays, g), [compared, weights])
        return (*formulas.scaled(layer, (d_x, d_filters[0])), None if layer.op == "adder" else d_filters[1])

    contract.defvjp(lambda *arrays: (contract(*arrays), arrays), backward)

    def apply(a: Inputs) -> jax.Array:
        x = jnp.moveaxis(JAX.pad(a["x"], layer.geometry.pads), -1, 0).astype(jnp.float32)
        names = ("kernel" if layer.op == "adder" else "templates", "kernel")
        filters = [a[name].reshape(-1, layer.features).astype(jnp.float32) for name in names]
        y = contract(x, *filters).reshape(layer.output_shape)
        return (-y if layer.op == "adder" else y).astype(layer.dtype)

    return apply


def build(work: Work) -> JaxProgram:
    return JaxProgram(work, formulas.function_of(JAX, work, conv))
