"""The keys of a config. `config_files` reads them from TOML files and the command line."""

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, field_validator, model_validator

from memconv.models._arrays import Layout
from memconv.models._spec import ModelSpec

DIGITS = "sklearn:digits"
MAX_SIDE = 8192
MAX_BATCH = 2**20
# The keys that say where the data are and how they are read. Runs are compared by what those lead to.
READING_KEYS = ("path", "class_names", "folders", "layout", "range", "first_label")

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DataConfig(_Section):
    path: str = Field(
        default=DIGITS,
        min_length=1,
        description="The data: a folder or a file, from the working folder, or the bundled digits.",
    )
    size: tuple[Side, Side] | None = Field(
        default=None, description="Height and width that images are scaled and cropped to; one number means a square."
    )
    channels: int | None = Field(default=None, ge=1, le=1024, description="1 turns images grey and 3 into RGB.")
    classes: int | None = Field(
        default=None, ge=2, le=1_000_000, description="The number of classes. Data that disagree are refused."
    )
    class_names: tuple[str, ...] | str | None = Field(
        default=None, description="Names for labels that are numbers: a list, or a text file with one name a line."
    )
    folders: Annotated[tuple[str, ...], Field(min_length=1, max_length=2)] | None = Field(
        default=None,
        description="The sub-folders that hold the training and the test classes; `.` is `data.path` itself.",
    )
    layout: Layout = Field(default="auto", description="Where arrays have their channels.")
    range: tuple[float, float] | None = Field(default=None, description="Arrays' values for black and for white.")
    first_label: int | None = Field(default=None, ge=0, le=1, description="The label of the first class: 0 or 1.")
    split: Literal["test", "validation"] = Field(
        default="test",
        description="What is evaluated. `validation` holds out training examples and leaves the test split alone.",
    )
    held_out: float = Field(
        default=0.2,
        gt=0,
        lt=1,
        description="The share of each class held out for validation, or if there is no test split.",
    )
    crop_padding: int = Field(
        default=0, ge=0, le=MAX_SIDE, description="Training images move by up to this many pixels."
    )
    flip: bool = Field(default=False, description="Whether half of the training images are mirrored left to right.")
    resident_mb: float = Field(
        default=1000, ge=0, description="Data of up to this many megabytes stay on the device. Larger sets stream."
    )

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: Any) -> Any:
        return (size, size) if isinstance(size, int | float | str) else size

    @field_validator("folders", mode="before")
    @classmethod
    def _one_folder(cls, folders: Any) -> Any:
        return (folders,) if isinstance(folders, str) else folders

    @field_validator("range")
    @classmethod
    def _has_width(cls, range: tuple[float, float] | None) -> tuple[float, float] | None:
        if range and range[0] == range[1]:
            raise ValueError("black and white must differ")
        return range


class OptimizerConfig(_Section):
    name: Literal["adamw", "sgd"] = Field(default="adamw", description="AdamW, or SGD with Nesterov momentum.")
    learning_rate: float = Field(default=0.003, gt=0, description="The rate at the end of the warm-up.")
    schedule: Literal["cosine", "constant"] = Field(
        default="cosine", description="`cosine` falls to 0 at the last step."
    )
    warmup: float = Field(
        default=0.1, ge=0, lt=1, description="The share of all steps over which the rate rises linearly."
    )
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SGD's momentum, or AdamW's first decay rate.")
    weight_decay: float = Field(
        default=0.0, ge=0, description="Applies to weights, and never to templates, norms or biases."
    )
    template_factor: float = Field(
        default=1.0, ge=0, description="Multiplies the rate of a similarity's templates, and of raw filters."
    )


class TrainConfig(_Section):
    start_from: str | None = Field(
        default=None,
        min_length=1,
        description="Weights to fine-tune, with a new classifier: a run folder, or a pretrained name or file.",
    )
    epochs: int = Field(default=10, ge=1, le=1_000_000, description="Passes over the training examples.")
    restarts: tuple[Annotated[int, Field(ge=1)], ...] = Field(
        default=(), description="Epochs after which the schedule starts again, as when epochs are added to a run."
    )
    batch_size: int = Field(default=128, ge=1, le=MAX_BATCH, description="Examples for each update, over all devices.")
    accumulate: int = Field(
        default=1, ge=1, description="Parts that a batch is run in, to save memory. Batch norm sees one part at a time."
    )
    memory_budget: ByteSize | None = Field(
        default=None, gt=0, description="The most that a step may take on each device, as `8GB`. It recomputes to fit."
    )
    label_smoothing: float = Field(
        default=0.0, ge=0, lt=1, description="The share of each label spread over all classes."
    )
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="Fixes the initial weights, the order, the crops and the flips."
    )
    checkpoint_steps: int = Field(
        default=1000, ge=1, description="Steps between saves within an epoch. Each epoch ends in one."
    )

    @property
    def part_size(self) -> int:
        """The examples that go through the network at once."""
        return self.batch_size // self.accumulate

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if any(first >= then for first, then in itertools.pairwise((*self.restarts, self.epochs))):
            raise ValueError(f"restarts = {list(self.restarts)} must rise, and stay below epochs = {self.epochs}")
        if self.batch_size % self.accumulate:
            raise ValueError(f"batch_size = {self.batch_size} must be a multiple of accumulate = {self.accumulate}")
        return self


class Config(_Section):
    """Everything that decides a run's result."""

    format: Literal[2] = Field(default=2, description="The version of the config format.")
    data: DataConfig = DataConfig()
    model: ModelSpec = ModelSpec()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()

    def replace(self, **sections: dict[str, Any]) -> "Config":
        """A checked copy with some keys changed, as in `config.replace(train={"batch_size": 64})`."""
        table = self.model_dump()
        return Config.model_validate(table | {name: table[name] | keys for name, keys in sections.items()})

    def without_budget(self) -> "Config":
        """The same run: a budget suits a machine, and leaves the result as it is."""
        return self.replace(train={"memory_budget": None})

    def flat(self) -> dict[str, Any]:
        """Each `section.key` and its value."""
        table = self.model_dump(mode="json")
        return {f"{section}.{key}": table[section][key] for section in SECTIONS for key in table[section]}


SECTIONS: dict[str, type[BaseModel]] = {
    "data": DataConfig,
    "model": ModelSpec,
    "optimizer": OptimizerConfig,
    "train": TrainConfig,
}
FIELDS = {f"{name}.{key}": field for name, section in SECTIONS.items() for key, field in section.model_fields.items()}
