"""How a command's config relates to the run that a folder already holds."""

import contextlib
import glob
import hashlib
from pathlib import Path
from typing import Any

from memconv.models import UnreadableError
from memconv.models._run_format import RECORD, RunRecord, read_record

from .config import READING_KEYS, Config
from .config_files import as_toml, to_toml
from .errors import UserError

RESNET_KEYS = ("width", "blocks", "stem", "padding", "split_signs")


def stored_config(record: RunRecord, folder: Path) -> Config:
    try:
        return Config.model_validate(record.config)
    except ValueError as error:
        raise UserError(f"{folder / RECORD}: its config is damaged, or from a newer memconv ({error})") from None


def differences(theirs: Config, ours: Config) -> str:
    """The keys that differ. Those for reading the data may: what they lead to is compared instead."""
    there, here = theirs.flat(), ours.flat()
    keys = [key for key in here if here[key] != there[key] and key.removeprefix("data.") not in READING_KEYS]
    return "; ".join(f"{key} is {as_toml(there[key])} there and {as_toml(here[key])} here" for key in keys)


def with_network_of(config: Config, model: dict[str, Any], channels: int | None, size: Any) -> Config:
    """`config` with the shape of the network that it starts from."""
    data = {"channels": channels, "size": config.data.size or size}
    return config.replace(model={key: model[key] for key in (*RESNET_KEYS, "block", "raw")}, data=data)


def with_layers_of(config: Config, stored: Config) -> Config:
    """`config` for a run's raw layers. They need its template factor, which a recipe for centred ones leaves out."""
    if config.model.raw or not stored.model.raw:
        return config
    factor = (stored if config.optimizer.template_factor == 1 else config).optimizer.template_factor
    return config.replace(model={"raw": True}, optimizer={"template_factor": factor})


def _as_it_began(config: Config, stored: Config, record: RunRecord) -> Config:
    """`config` with what its command meant when the run began."""
    if (start := config.train.start_from) and stored.train.start_from in (start, absolute(start)):
        config = with_layers_of(config, stored)
        config = with_network_of(config, stored.model.model_dump(), stored.data.channels, stored.data.size)
        return config.replace(train={"start_from": stored.train.start_from})
    began_in_format_1 = record.preprocessing.eight_bits
    return with_layers_of(config, stored) if began_in_format_1 else config


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def continued(config: Config, record: RunRecord, folder: Path) -> Config:
    """The config with which `config` goes on in `folder`. It must be that run's, perhaps with more epochs."""
    stored, options = stored_config(record, folder), config.train
    config = _as_it_began(config, stored, record)
    if options.epochs > stored.train.epochs:
        restarts = (*stored.train.restarts, stored.train.epochs)
        longer = stored.replace(train={"epochs": options.epochs, "restarts": restarts})
    else:
        longer = stored
    if options.epochs >= stored.train.epochs and options.restarts in ((), stored.train.restarts):
        config = config.replace(train={"restarts": longer.train.restarts})
    if changed := differences(longer.without_budget(), config.without_budget()):
        raise UserError(
            f"{folder}: holds a run with a different config: {changed}. Choose another --out, or resume it with "
            f"`memconv train {folder / 'config.toml'} --out {folder}`"
        )
    return config


def default_folder(name: str, config: Config) -> Path:
    """A folder of its own for each config, so that the same command resumes and another starts afresh."""
    stem, config = Path(name).stem, config.without_budget()
    own = Path("runs") / f"{stem}-{hashlib.sha256(to_toml(config).encode()).hexdigest()[:8]}"
    # The digest of a config changes when a release adds a key.
    for folder in [] if own.exists() else sorted(own.parent.glob(f"{glob.escape(stem)}-{'[0-9a-f]' * 8}")):
        with contextlib.suppress(UserError, UnreadableError):
            record = read_record(folder)
            if continued(config, record, folder) == stored_config(record, folder).without_budget():
                return folder
    return own
