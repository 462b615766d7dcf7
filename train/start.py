"""The weights that a run starts from: pretrained ones, or an earlier run's."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from memconv.models import Preprocessing, ResNet50, UnreadableError, pretrained
from memconv.models._arrays import convert
from memconv.models._classifier import find_checkpoint, restore, split_network
from memconv.models._run_format import RECORD

from .config import Config
from .config_files import as_toml
from .continuing import RESNET_KEYS, stored_config, with_layers_of, with_network_of
from .display import say
from .errors import UserError
from .history import training_history

_IMAGENET = Preprocessing(shape=(224, 224, 3), white=1, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class Start(NamedTuple):
    """A trained network without its classifier.

    Attributes:
        config: the command's, with that network's shape.
        weights: its body's parameters, and its batch statistics.
        preprocessing: of the images that it was trained on.
        trained_on: their digests, if they are known.
    """

    config: Config
    weights: tuple[Any, Any]
    preprocessing: Preprocessing
    trained_on: np.ndarray | None

    def normalising(self, own: Preprocessing) -> Preprocessing:
        """`own`, with the statistics that the weights expect. Arrays that are not pixels keep theirs."""
        theirs = self.preprocessing
        if own.black or theirs.black or own.shape[2] != theirs.shape[2]:
            return own
        mean, std = (
            convert(np.array(values), (0, theirs.white), (0, own.white)) for values in (theirs.mean, theirs.std)
        )
        # Under those, a faint signal would stay faint.
        if max(own.std) < min(std) / 10:
            return own
        return own.model_copy(update={"mean": tuple(mean.tolist()), "std": tuple(std.tolist())})


def open_start(config: Config) -> Start:
    name = config.train.start_from
    assert name
    start = _from_run(config, Path(name)) if (Path(name) / RECORD).exists() else _from_pretrained(config, name)
    say(f"Starting from {name}, with a new classifier")
    before, after = config.flat(), start.config.flat()
    if changed := [f"{key}={as_toml(value)}" for key, value in after.items() if value != before[key]]:
        say(f"Its network sets {' '.join(changed)}")
    return start


def _weights(network: nnx.Module) -> tuple[Any, Any]:
    _, params, stats = split_network(network)
    return params["body"], stats


def _from_run(config: Config, folder: Path) -> Start:
    saved = find_checkpoint(folder)
    if saved.caveat:
        say(saved.caveat)
    stored = stored_config(saved.record, folder)
    theirs, ours = stored.model, config.model
    if (theirs.conv, theirs.metric) != (ours.conv, ours.metric):
        raise UserError(
            f"{folder}: has other layers than this config. To fine-tune it, set "
            f"model.conv={as_toml(theirs.conv)} model.metric={theirs.metric}"
        )
    _, trained_on = training_history(folder, saved.record)
    if trained_on is None:
        say(f"{folder}: its training data are gone or changed, and format 1 does not record them. They may be scored")
    height, width, channels = saved.record.preprocessing.shape
    config = with_network_of(with_layers_of(config, stored), theirs.model_dump(), channels, (height, width))
    network = restore(saved, ours.layers()["conv"] if ours.is_own else None).network
    return Start(config, _weights(network), saved.record.preprocessing, trained_on)


def _from_pretrained(config: Config, name: str) -> Start:
    model = config.model.model_copy(update={"raw": False})
    try:
        network = pretrained(name, conv=model.layers()["conv"])
    except UnreadableError as error:
        raise UserError(f"train.start_from names neither a run folder nor pretrained weights: {error}") from error
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"train.start_from = {as_toml(name)}: {error}") from error
    shape = {key: getattr(network, key) for key in RESNET_KEYS}
    shape |= {"block": "bottleneck" if isinstance(network, ResNet50) else "basic", "raw": False}
    return Start(with_network_of(config, shape, network.channels, None), _weights(network), _IMAGENET, None)
