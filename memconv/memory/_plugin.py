"""JAX's CUDA plugin on a machine that has no GPU.

There the plugin's check for CUDA's run-time libraries fails, logs a traceback and leaves the plugin unloaded, although
compiling needs none of them. This is the one place that leans on the plugin's module, which is not JAX's public API.
"""

import importlib
import importlib.util
import os
from pathlib import Path

_PLUGIN = "jax_plugins.xla_cuda13"
_SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")


def skip_library_check_without_gpu() -> None:
    """Let the plugin load quietly when JAX starts. A machine with a GPU keeps the check."""
    if importlib.util.find_spec("jax_cuda13_plugin") and not any(Path(name).exists() for name in _DRIVER_FILES):
        os.environ.setdefault(_SKIP_CHECK, "1")


def load_late() -> None:
    """Load the plugin after JAX has started without it. Raises ImportError if it is not installed."""
    plugin = importlib.import_module(_PLUGIN)
    os.environ[_SKIP_CHECK] = "1"
    plugin.initialize()
