"""Small text files that people type."""

from pathlib import Path

from .errors import UserError

MAX_TEXT_BYTES = 16_000_000


def decode(content: bytes, file: object) -> str:
    """The text of `file`, with plain line ends."""
    if len(content) > MAX_TEXT_BYTES:
        raise UserError(f"{file}: larger than the limit of {MAX_TEXT_BYTES // 10**6} MB for a text file")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file}: not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{file}: not UTF-8 text (it holds zero bytes); save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        return decode(file.read(MAX_TEXT_BYTES + 1), path)


def printable(text: str) -> str:
    """`text` with tabs, line ends and invisible characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
