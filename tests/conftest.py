"""Settings for every test: two CPU devices, and hypothesis seeded and without deadlines."""

import os

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")  # Else references use TF32 on a GPU.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A package mirror may set a timeout of years, which overflows when the hub's client has to wait for a connection.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))


def pytest_configure(config):
    """Optimising XLA's machine code would take a third of the quick tests' time. It changes no plan.

    Unoptimised, jax 0.11.2 rounds one term in several ways, so that a maximum's gradient misses its winners.
    """
    if config.option.markexpr == "not slow" and jax.__version_info__ >= (0, 12):
        os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
