"""Describes this machine and finds its limits. It starts the device, so it runs in a worker."""

import importlib.metadata
import os
import platform
import timeit

import cpuinfo
import jax
import jax.numpy as jnp

from benchmarks.results import Machine

_PACKAGES = ("jax", "flax", "torch", "triton")
_CPU_BYTES = 12e9
_UNITS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
# Instructions a second over all lanes (132 multiprocessors × 128 × 1.98 GHz), and bytes a second.
_RATED = {"NVIDIA H100 80GB HBM3": (33.4e12, 3.35e12), "NVIDIA H200": (33.4e12, 4.8e12)}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _multiply_adds_per_second(size: int) -> float:
    a, product = jnp.ones((size, size)), jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    return size**3 / min(timeit.repeat(lambda: product(a).block_until_ready(), number=1, repeat=5))


def _bytes_per_second() -> float:
    arrays, increment = [jnp.ones(2**26)], jax.jit(lambda a: a + 1, donate_argnums=0)
    times = timeit.repeat(lambda: arrays.append(increment(arrays.pop()).block_until_ready()), number=1, repeat=5)
    return 2 * arrays[0].nbytes / min(times)


def _terms_per_second() -> dict[str, float]:
    from benchmarks import rates  # It loads LLVM.

    return rates.terms_per_second(cores())


def describe() -> Machine:
    device, installed = (
        jax.devices()[0],
        {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()},
    )
    if device.platform not in ("cpu", "gpu"):
        raise ValueError(f"the benchmarks run on a CPU or a GPU, got {device.device_kind}; set JAX_PLATFORMS=cpu")
    cpu = cpuinfo.get_cpu_info()
    unit = next((f" with {name}" for flag, name in _UNITS.items() if flag in cpu.get("flags", ())), "")
    host, on_cpu = f"{cpu['brand_raw']}, {cores()} cores", device.platform == "cpu"
    rated = _RATED.get(device.device_kind)
    instructions, traffic = rated or (0 if on_cpu else _multiply_adds_per_second(8192), _bytes_per_second())
    return Machine(
        platform=device.platform,
        hardware=host + unit if on_cpu else f"{device.device_kind} (host: {host})",
        versions={"Python": platform.python_version()} | {p: installed[p] for p in _PACKAGES if p in installed},
        memory_bytes=_CPU_BYTES if on_cpu else 0.8 * device.memory_stats()["bytes_limit"],
        instructions_per_second=instructions,
        terms_per_second=_terms_per_second() if on_cpu else {},
        bytes_per_second=traffic,
        limits_are_rated=rated is not None,
    )
