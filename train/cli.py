"""The `memconv` command. Each subcommand imports what it needs, so that --help answers at once."""

import argparse
import importlib
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .errors import AgreedError, UserError, describe, is_user_error

if TYPE_CHECKING:
    from .inference import StoredRun


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def byte_size(text: str) -> int:
    import pydantic

    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a size such as 16GB or 512MiB, got {text!r}") from None


def number_pair(text: str) -> tuple[float, float]:
    first, second = map(float, text.split(","))
    if not (math.isfinite(first - second) and first != second):
        raise argparse.ArgumentTypeError(f"must be two different numbers, such as 0,1, got {text!r}")
    return first, second


def split_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that name configs, and those of the form section.key=value."""
    names = [word for word in words if "=" not in word or os.path.isfile(word)]  # noqa: PTH113
    return names, [word for word in words if word not in names]


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [section.key=value ...] [--out DIR] [options]"
    parser.add_argument("words", nargs="*", metavar="CONFIG", help="a TOML file or a shipped config (default: digits)")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: one for each config in runs/)"
    )
    parser.add_argument("--devices", type=positive_integer, metavar="N", help="use the first N devices (default: all)")
    parser.add_argument("--memory-limit", type=byte_size, metavar="SIZE", help="a step's most on each device, as 16GB")
    parser.add_argument("--tensorboard", action="store_true", help="log each step to DIR/tensorboard")
    parser.add_argument("--no-compare", action="store_true", help="skip the closing comparison of memory")
    machines = parser.add_argument_group("on several machines, start the same command on each with")
    machines.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    machines.add_argument("--processes", type=positive_integer, metavar="N", help="how many processes there are")
    machines.add_argument("--process-id", type=int, metavar="I", help="which this one is, from 0")


def _train(args: argparse.Namespace) -> None:
    from .config_files import DEFAULT, load_config

    names, overrides = split_overrides(args.words)
    if len(names) > 1:
        raise UserError(f"{names[1]!r}: train takes one config, then overrides as section.key=value with no spaces")
    name = names[0] if names else DEFAULT
    config = load_config(name, overrides)

    from .board import require_tensorboard
    from .continuing import default_folder
    from .devices import Devices, connect
    from .run import Options, train, with_absolute_paths

    if args.tensorboard:
        require_tensorboard()
    if _is_distributed(args):
        connect(args.coordinator, args.processes, args.process_id)
    config = with_absolute_paths(config)
    out = args.out.expanduser() if args.out else default_folder(name, config)
    train(config, out, Devices(args.devices), Options(args.memory_limit, args.tensorboard, not args.no_compare))


def _is_distributed(args: argparse.Namespace) -> bool:
    given = [value is not None for value in (args.coordinator, args.processes, args.process_id)]
    if not any(given):
        return False
    if not all(given) or args.devices:
        raise UserError("--coordinator, --processes and --process-id go together, and without --devices")
    host, _, port = args.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator must be HOST:PORT, got {args.coordinator!r}")
    if not 0 <= args.process_id < args.processes:
        raise UserError(f"--process-id must be from 0 to {args.processes - 1}, got {args.process_id}")
    return True


def _run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=positive_integer, metavar="N", help="the checkpoint (default: the newest)")
    parser.add_argument("--layer", metavar="MODULE:CLASS", help="import this, for a run with a layer of your own")


def _stored_run(args: argparse.Namespace) -> "StoredRun":
    from .inference import StoredRun

    return StoredRun(args.folder.expanduser(), args.step, args.layer)


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="data.key=value", help="data.path, data.split, ...")
    _run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _eval(args: argparse.Namespace) -> None:
    from .inference import evaluate_run

    evaluate_run(_stored_run(args), args.overrides, as_json=args.json)


def _predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="images, .npy arrays of them, or folders")
    _run_arguments(parser)
    layouts = ("auto", "channels_last", "channels_first")
    parser.add_argument("--layout", choices=layouts, default="auto", help="where arrays have their channels")
    parser.add_argument("--range", type=number_pair, metavar="BLACK,WHITE", help="arrays' units (default: the run's)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each image")


def _predict(args: argparse.Namespace) -> None:
    from .inference import predict_files

    predict_files(_stored_run(args), args.files, args.layout, args.range, as_json=args.json)


def _configs(_: argparse.Namespace) -> None:
    from .config_files import shipped_configs

    for name, path in shipped_configs().items():
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        print(f"{name:<28}{first_line[2:] if first_line.startswith('# ') else ''}")


class _Command(NamedTuple):
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]


def _in_module(name: str, help: str) -> _Command:
    return _Command(
        help,
        lambda parser: importlib.import_module(name, __package__).add_arguments(parser),
        lambda args: importlib.import_module(name, __package__).run(args),
    )


_COMMANDS = {
    "train": _Command("train a ResNet, or resume its run", _train_arguments, _train),
    "eval": _Command("score a run on its test split", _eval_arguments, _eval),
    "predict": _Command("classify images with a run", _predict_arguments, _predict),
    "runs": _in_module(".runs", "show trained runs side by side"),
    "compare": _in_module(".compare", "show the memory of configs side by side"),
    "profile": _in_module(".profile", "trace a config's step and plot its memory"),
    "configs": _Command("list the shipped configs", lambda parser: None, _configs),
}


def _dispatch(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="memconv", description="Train and measure networks of memconv's layers.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    parsers = {name: subparsers.add_parser(name, help=c.help, description=c.help) for name, c in _COMMANDS.items()}
    name = parser.parse_args(argv[:1]).command
    _COMMANDS[name].add_arguments(parsers[name])
    _COMMANDS[name].run(parsers[name].parse_intermixed_args(argv[1:]))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    # Pillow warns about large pictures at half of the size that it refuses.
    warnings.filterwarnings("ignore", message=".*decompression bomb")
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        print("memconv: interrupted. A run resumes with the same command", file=sys.stderr)
        return _leave(130)
    except Exception as error:
        if not is_user_error(error):
            raise
        print(f"memconv: {describe(error)}", file=sys.stderr)
        return 1 if isinstance(error, AgreedError) else _leave(1)
    return 0


def _leave(status: int) -> int:
    """One of several processes leaves at once: on its way out, JAX would wait for others that are waiting for it."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)
    return status
