"""MNIST and its relatives, in the IDX format."""

import math
import struct
import zlib
from pathlib import Path

import numpy as np

from ..errors import UserError
from .bundles import Member
from .source import Source, Split

IDX_NAMES = r"(?:[^.].*)?(train|t10k|test)[-_.](images|labels)[-_.]idx[13][-_.]ubyte(?:\.gz)?"

# IDX files hold no class names, and Fashion-MNIST's have the same file names as MNIST's: its labels tell it apart.
_FASHION_LABELS_CRC = 0x2ED6E46A
_FASHION_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def read_idx(path: Path, members: dict[str, Member]) -> Source | None:
    if not any(name.endswith(("-images", "-labels")) for name in members):
        return None
    members = {name.replace("test", "t10k"): member for name, member in members.items()}
    train, test = (_split(path, members, name) for name in ("train", "t10k"))
    is_fashion = zlib.crc32(train.labels.tobytes()) == _FASHION_LABELS_CRC
    return Source(train, test, len(_FASHION_CLASSES), _FASHION_CLASSES) if is_fashion else Source(train, test)


def _split(path: Path, members: dict[str, Member], split: str) -> Split:
    arrays = []
    for kind, rank in (("images", 3), ("labels", 1)):
        if f"{split}-{kind}" not in members:
            raise UserError(f"{path}: {split}-{kind}-idx{rank}-ubyte(.gz) is missing")
        arrays.append(_parse(members[f"{split}-{kind}"], kind, rank))
    return Split(arrays[0][..., None], arrays[1], members[f"{split}-labels"].place)


def _parse(member: Member, kind: str, rank: int) -> np.ndarray:
    place, content = member
    magic, header = bytes([0, 0, 8, rank]), 4 + 4 * rank
    if not magic.startswith(content[:4]):
        raise UserError(
            f"{place}: not an IDX file of {kind}: it starts with 0x{content[:4].hex()}, not 0x{magic.hex()}"
        )
    if len(content) < header:
        raise UserError(f"{place}: truncated: it has only {len(content)} bytes")
    shape = struct.unpack_from(f">{rank}I", content, 4)
    if len(content) != (expected := header + math.prod(shape)):
        fault = "truncated" if len(content) < expected else "too long"
        raise UserError(f"{place}: {fault}: {shape[0]:,} {kind} take {expected:,} bytes, but it has {len(content):,}")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
