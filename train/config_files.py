"""Configs as TOML files and `section.key=value` overrides."""

import json
import re
import tomllib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import tomli_w
from pydantic_core import ErrorDetails

from memconv.models._run_format import RECORD

from .config import FIELDS, Config
from .errors import UserError, nearest
from .text import printable, read_text

DEFAULT = "digits"
SHIPPED = Path(__file__).parent.parent / "configs"
_COMMAND_LINE = "command line"


class _Setting(NamedTuple):
    value: Any
    source: str


def shipped_configs() -> dict[str, Path]:
    """The configs that come with memconv, by name."""
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def load_config(name: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """The config in the file `name`, or the shipped one of that name, with `section.key=value` overrides applied.

    Raises:
        UserError: with the file, the key and the nearest valid name.
    """
    settings = _read(_find(str(name or DEFAULT), Path()), ()) | dict(map(_parse_override, overrides))
    config = _validate(settings, ())
    source = settings["model.conv"].source if config.model.is_own else _COMMAND_LINE
    if source != _COMMAND_LINE and Path(source).resolve().with_name(RECORD).exists():
        raise UserError(
            f"{source}: is a stored run's, and names code to import. If you trust it, add "
            f"model.conv={config.model.conv} to the command"
        )
    return config


def apply_overrides(config: Config, overrides: Sequence[str]) -> Config:
    return _validate({key: _Setting(value, "the run's config") for key, value in config.flat().items()}, overrides)


def _validate(settings: dict[str, _Setting], overrides: Sequence[str]) -> Config:
    settings = settings | dict(map(_parse_override, overrides))
    table: dict[str, dict[str, Any]] = {}
    for key, (value, source) in settings.items():
        _check_key(key, value, source)
        section, _, option = key.partition(".")
        table.setdefault(section, {})[option] = value
    try:
        return Config.model_validate(table)
    except pydantic.ValidationError as error:
        raise UserError(_explain(error.errors()[0], settings)) from None


def to_toml(config: Config) -> str:
    """`config` as a file that `load_config` reads back."""
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))


def as_toml(value: Any) -> str:
    """A value as a message shows it."""
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _find(name: str, folder: Path) -> Path:
    """A shipped config's name means that config in every folder. Anything else is a path."""
    shipped = shipped_configs()
    own = folder / Path(name).expanduser()
    if name in shipped:
        return shipped[name]
    for path in (own, Path(f"{own}.toml")):
        if path.is_file():
            return path
    known = [*shipped, *(str(path) for path in own.parent.glob("*.toml"))]
    raise UserError(
        f"{name}: no such file or shipped config; did you mean {nearest(name.removeprefix('configs/'), known)}?"
    )


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, _Setting]:
    """The settings of a file, over those of the config that it extends."""
    if path.resolve() in children:
        raise UserError(f"{path}: extends itself")
    if not (table := _parse_toml(path)):
        raise UserError(f"{path}: sets no key")
    if (version := table.pop("format", 2)) not in (1, 2):
        raise UserError(f"{path}: format = {as_toml(version)}, but this memconv reads configs of format 1 and 2")
    # A run's config.toml has every key that its format has, and must go on meaning that run.
    settings = {"model.raw": _Setting(True, str(path))} if version == 1 else {}
    if "extends" in table:
        children = (*children, path.resolve())
        try:
            parent = _find(str(table.pop("extends")), path.parent)
        except UserError as error:
            raise UserError(f"{path}: extends {error}") from None
        settings = _read(parent, children)  # Its layers go with its recipe.
    for section, options in table.items():
        keys = (
            {f"{section}.{key}": v for key, v in options.items()} if isinstance(options, dict) else {section: options}
        )
        settings |= {key: _Setting(value, str(path)) for key, value in keys.items()}
    return settings


def _parse_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.rstrip().split("\n")[-1] if place is None else text.split("\n")[int(place[1]) - 1]
        raise UserError(
            f"{path}: not valid TOML: {error}: {printable(line.strip()[:200])}\n"
            "Write key = value, with text in straight quotes (single ones around a backslash), "
            "true and false in lower case, and numbers such as 0.5."
        ) from None


def _types(annotation: Any) -> Iterator[Any]:
    """`annotation` and everything inside it: classes, and the values of literals."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _types(argument)


def _parse_override(override: str) -> tuple[str, _Setting]:
    """On a command line, text needs no quotes, a list needs no brackets, and `none` unsets a key."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise UserError(f"{_COMMAND_LINE}: {override!r} is not of the form section.key=value")
    annotation = FIELDS[key].annotation if key in FIELDS else None
    types = list(_types(annotation))
    if text.lower() == "none" and type(None) in types:
        return key, _Setting(None, _COMMAND_LINE)
    takes_list = any(typing.get_origin(kind) is tuple for kind in types)
    is_list = typing.get_origin(annotation) is tuple or ("," in text and takes_list)
    if is_list and not isinstance(_parse_value(text, keep_text=False), list):
        entries = text.strip("[]()").split(",")
        return key, _Setting([_parse_value(entry.strip(), keep_text=str in types) for entry in entries], _COMMAND_LINE)
    return key, _Setting(_parse_value(text, keep_text=str in types), _COMMAND_LINE)


def _parse_value(text: str, *, keep_text: bool) -> Any:
    """`text` as a TOML value if it is one. With `keep_text`, what looks like a number or a date stays text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return text if keep_text and not isinstance(value, str | list) else value


def _check_key(key: str, value: Any, source: str) -> None:
    if key not in FIELDS:
        option = key.rpartition(".")[2].lower()
        option = {"lr": "learning_rate"}.get(option, option)
        namesakes = [valid for valid in FIELDS if valid.endswith(f".{option}")]
        valid = namesakes or (FIELDS if "." in key else [*FIELDS, "extends", "format"])
        raise UserError(f"{source}: unknown key {key}; did you mean {nearest(key, valid)}?")
    # pydantic would read true as 1.
    entries = value if isinstance(value, list) else [value]
    if any(isinstance(entry, bool) for entry in entries) and bool not in _types(FIELDS[key].annotation):
        raise UserError(f"{source}: {key} = {as_toml(value)}: this key does not take true or false")


def _explain(error: ErrorDetails, settings: dict[str, _Setting]) -> str:
    key = ".".join(map(str, error["loc"][:2]))
    reason = error["msg"].removeprefix("Value error, ")
    if key not in settings:  # Keys of one section that do not fit together.
        section = error["loc"][0]
        sources = dict.fromkeys(setting.source for name, setting in settings.items() if name.startswith(f"{section}."))
        return f"{' and '.join(sources)}: in [{section}], {reason}"
    value, source = settings[key]
    message = f"{source}: {key} = {as_toml(value)}: {reason[0].lower()}{reason[1:]}"
    choices = [choice for choice in _types(FIELDS[key].annotation) if isinstance(choice, str)]
    return f'{message}; did you mean "{nearest(str(value), choices)}"?' if choices else message
