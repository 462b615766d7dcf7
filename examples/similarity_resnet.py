"""A ResNet-18 whose convolutions are all Σ w·|x − t|, on 128 images of 32×32.

Usage: python examples/similarity_resnet.py [h100|a100]
"""

import functools
import sys

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import memconv
from memconv.models import ResNet18
from memconv.nnx import SimilarityConv

CONVOLUTIONS = {
    "Before: the plain formula": functools.partial(SimilarityConv, implementation="reference"),
    "After: SimilarityConv": SimilarityConv,
    "For scale: nnx.Conv": nnx.Conv,
}

target = sys.argv[1] if sys.argv[1:] else None
images = jax.ShapeDtypeStruct((128, 32, 32, 3), jnp.float32)


def loss(model: ResNet18, images: Array) -> Array:
    return jnp.square(model(images)).mean()


for title, conv in CONVOLUTIONS.items():
    model = nnx.eval_shape(lambda conv=conv: ResNet18(conv=conv))  # Shapes only: no weight is allocated.
    kept = memconv.saved_residuals(loss, model, images, argnums=0, target=target)
    print(title, kept.summary(), sep="\n", end="\n\n")
