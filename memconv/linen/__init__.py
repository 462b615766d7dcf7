"""Layers for flax.linen."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if not name[0].isupper():
        raise AttributeError(name)
    conv = name in ("SimilarityConv", "DistanceConv", "AdderConv")
    home = "conv" if conv else "loops" if name == "WeightedSum" else "symmetric"
    return getattr(importlib.import_module(f"memconv.linen.{home}"), name)
