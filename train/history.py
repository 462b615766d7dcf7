"""What a stored run has trained on."""

from pathlib import Path

import numpy as np

from memconv.models._run_format import RunRecord, read_trained_on

from .config import Config
from .continuing import stored_config
from .data.dataset import open_dataset
from .data.survey import survey
from .errors import is_user_error


def training_history(
    folder: Path, record: RunRecord, moved: Config | None = None
) -> tuple[RunRecord, np.ndarray | None]:
    """The record with its first label, and the digests of the training examples.

    A run of format 1 stores neither. They are found from its data, where they were or where `moved` has them. The
    digests are None if those are gone or have changed.
    """
    if record.trained_on:
        return record, read_trained_on(folder, record)
    config = stored_config(record, folder)
    if moved:
        config = moved.replace(data={"split": config.data.split})
    try:
        dataset = open_dataset(config, record)
        if not dataset.is_the_runs:
            return record, None
        trained_on = survey(dataset.decoded()).trained_on
    except Exception as error:
        if not is_user_error(error):
            raise
        return record, None
    return record.model_copy(update={"first_label": dataset.first_label}), trained_on
