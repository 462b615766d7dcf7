"""A trained network with the preprocessing and class names that it was trained with."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from memconv.models import _run_format as run_format
from memconv.models._errors import UnreadableError
from memconv.models._preprocessing import Preprocessing
from memconv.models._resnet import ResNet
from memconv.models._spec import ModelSpec

_BATCH = 32


class Classifier(nnx.Module):
    """From images of `(*batch, height, width, channels)`, in the training data's units, to logits.

    Attributes:
        network: the ResNet, which takes normalised images.
        preprocessing: the images' shape, units and statistics. Its `read(path)` turns a file into a batch.
        class_names: the name of each logit.
    """

    def __init__(self, network: ResNet, preprocessing: Preprocessing, class_names: tuple[str, ...]) -> None:
        self.network, self.preprocessing, self.class_names = network, preprocessing, class_names

    def __call__(self, images: Any) -> jax.Array:
        if (shape := np.shape(images))[-3:] != self.preprocessing.shape:
            raise ValueError(f"images must end in the trained shape {self.preprocessing.shape}, got {shape}")
        return self.network(self.preprocessing.normalize(images))

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """Each class's probability for any number of images, as (count, classes). It runs them in small batches."""
        if np.ndim(images) != 4:
            raise ValueError(f"images must have shape (count, height, width, channels), got {np.shape(images)}")
        results = [np.empty((0, len(self.class_names)), np.float32)]
        for start in range(0, len(images), _BATCH):
            batch = np.asarray(images[start : start + _BATCH], np.float32)
            # A full batch each time, so that one compiled program serves every call.
            results.append(np.asarray(_probabilities(self, np.resize(batch, (_BATCH, *batch.shape[1:]))))[: len(batch)])
        return np.concatenate(results)


@jax.jit
def _probabilities(classifier: Classifier, images: jax.Array) -> jax.Array:
    return jax.nn.softmax(classifier(images))


def split_network(network: nnx.Module) -> tuple[nnx.GraphDef, dict[Any, Any], dict[Any, Any]]:
    """A network's structure, then its parameters and its other state as nested dicts of arrays that NumPy can hold."""
    graph, params, *stats = nnx.split(network, nnx.Param, ...)
    return graph, nnx.to_pure_dict(params), jax.tree.map(_without_key_type, nnx.to_pure_dict(stats[0]))


def _without_key_type(leaf: Any) -> Any:
    if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return jax.eval_shape(jax.random.key_data, leaf) if is_abstract else jax.random.key_data(leaf)


def merge_network(graph: nnx.GraphDef, params: Any, stats: Any) -> Any:
    """The inverse of `split_network`."""
    network = nnx.merge(graph, params, stats)
    for key in jax.tree.leaves(nnx.state(network, nnx.RngKey), is_leaf=lambda node: isinstance(node, nnx.Variable)):
        key.set_value(jax.random.wrap_key_data(key.get_value()))
    return network


class Saved(NamedTuple):
    """A whole checkpoint of a run, and what its user should know if it is not the end of that run."""

    record: run_format.RunRecord
    checkpoint: Path
    progress: run_format.Progress
    caveat: str | None


def find_checkpoint(folder: Path, step: int | None = None) -> Saved:
    record, divergence = run_format.read_record(folder), run_format.read_divergence(folder)
    state = f"the run diverged: {divergence.what} was not finite at step {divergence.step:,}" if divergence else None
    if not (checkpoints := {int(path.name): path for path in run_format.checkpoints(folder)}):
        raise UnreadableError(f"{folder}: has no checkpoint{f', as {state}' if state else ' yet'}")
    if (checkpoint := checkpoints.get(max(checkpoints) if step is None else step)) is None:
        raise UnreadableError(f"{folder}: has no checkpoint of step {step}, only of {', '.join(map(str, checkpoints))}")
    progress, epochs = run_format.read_progress(checkpoint), record.config.get("train", {}).get("epochs", 0)
    if step is None and len(progress.metrics) < epochs:
        state = state or "the run has not finished: it is going on, was stopped or diverged"
    caveat = state and f"{folder}: {state}. Using step {progress.step:,}, of epoch {progress.epoch} of {epochs}"
    return Saved(record, checkpoint, progress, caveat)


def load(folder: str | Path, *, step: int | None = None, conv: Callable[..., Any] | None = None) -> Classifier:
    """A run that `memconv train` wrote to `folder`, ready for inference on any device.

    A run that diverged or has not finished gives a warning, which names the epoch that is used.

    Args:
        folder: the run folder.
        step: which checkpoint to use; the newest if not given.
        conv: the layer class, if the run has one of your own. `load` never imports what a run folder names.

    Raises:
        UnreadableError: if `folder` is no run, has no checkpoint yet, is damaged, or has a newer format.
    """
    saved = find_checkpoint(Path(folder).expanduser(), step)
    if saved.caveat:
        warnings.warn(saved.caveat, stacklevel=2)
    return restore(saved, conv)


def restore(saved: Saved, conv: Callable[..., Any] | None = None) -> Classifier:
    record, folder = saved.record, saved.checkpoint.parent.parent
    try:
        # These three suit the machine that trained it, and do not change the logits.
        spec = ModelSpec(**record.config["model"] | {"implementation": "auto", "policy": "none", "compress": "none"})
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableError(f"{folder / run_format.RECORD}: describes no known model ({error})") from error
    if spec.is_own and conv is None:
        raise UnreadableError(
            f"{folder}: has the layer {spec.conv}, and memconv imports nothing that a run folder names. "
            f"If you trust it, add --layer={spec.conv} to the command, or give `load` the class as conv="
        )
    if conv is not None and not spec.is_own:
        raise UnreadableError(f"{folder}: has memconv's {spec.conv} layers, so it takes no layer class")
    channels, classes = record.preprocessing.shape[2], len(record.class_names)
    abstract = nnx.eval_shape(lambda: spec.build(channels, classes, rngs=nnx.Rngs(0), conv=conv))
    graph, params, stats = split_network(abstract)
    arrays = jax.device_put(run_format.read_arrays(saved.checkpoint, {"params": params, "stats": stats}))
    network = merge_network(graph, arrays["params"], arrays["stats"])
    network.eval()
    return Classifier(network, record.preprocessing, record.class_names)
