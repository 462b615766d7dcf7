"""The error that the command shows as one message, with no traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """A fault in a config, a data file, a run folder or the command line, which the user can mend."""


class AgreedError(UserError):
    """A `UserError` that every process of a run raises at the same point."""


def is_out_of_memory(error: BaseException) -> bool:
    import jax

    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def is_user_error(error: BaseException) -> bool:
    from memconv.models._errors import UnreadableError

    return isinstance(error, UserError | UnreadableError | OSError) or is_out_of_memory(error)


def describe(error: BaseException) -> str:
    """The message for an error that `is_user_error`."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name that is spelled most like `name`."""
    return difflib.get_close_matches(name.lower(), list(valid), n=1, cutoff=0)[0]


@contextlib.contextmanager
def reading(file: object, kind: str) -> Iterator[None]:
    """Blame `file` for whatever a parser raises: on damaged input they raise errors of many types."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{file}: truncated, damaged or not {kind} ({error})") from error
