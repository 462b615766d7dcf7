"""Starts the `memconv` command, whose package is called `train`, as many users' own scripts are."""

import os
import sys
from pathlib import Path


def _hides_our_package(entry: str) -> bool:
    folder = Path(entry).resolve()
    has_train = (folder / "train.py").exists() or (folder / "train" / "__init__.py").exists()
    return has_train and folder != Path(__file__).parent.resolve()


def main() -> int:
    """With PYTHONPATH=. an import of `train` would run the user's script, here or in a process that this one starts."""
    sys.path[:] = [entry for entry in sys.path if not _hides_our_package(entry)]
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if not _hides_our_package(entry))
    from train import cli

    return cli.main()
