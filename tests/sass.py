"""Reads the machine code of the Mosaic kernels in a program compiled for a GPU."""

import collections
import dataclasses
import re
import tempfile
from pathlib import Path

import pytest

from memconv.memory._targets import compile_for


@dataclasses.dataclass
class Kernel:
    name: str
    registers: int
    spilled_bytes: int
    loop: collections.Counter  # The instructions of the innermost loop that does the arithmetic.


def _innermost_loop(listing):
    code, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.search(r"\*/\s+(?:@\S+\s+)?([A-Z]\w*)", line):
            code.append(instruction[1])
            if (jump := re.search(r"BRA.*`\((\S+)\)", line)) and jump[1] in labels:
                loops.append(code[labels[jump[1]] :])
    return collections.Counter(
        min(
            (loop for loop in loops if loop.count("FADD") > 3 and ("REDG" in loop or "sum_onto_both" not in listing)),
            key=len,
            default=code,
        )
    )


def compiled_kernels(fn, *args, target="h100"):
    """The program and its kernels. Mosaic compiles a kernel once a process, so use shapes of your own."""
    with tempfile.TemporaryDirectory() as folder:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"PTXAS": "1", "SASS": "1", "TO": folder}.items():
                patch.setenv(f"MOSAIC_GPU_DUMP_{name}", value)
            compiled = compile_for(target, fn, *args)
        kernels = []
        for path in sorted(Path(folder).glob("*.sass*")):
            report = path.with_suffix(".ptxas").read_text()
            registers, spilled = (
                int(re.search(rf"(\d+) {what}", report)[1]) for what in ("registers", "bytes spill stores")
            )
            kernels.append(
                Kernel(
                    re.search(r"sum_onto_[a-z]+|fold_positions|scatter(_at)?|pull_back|over_windows", report)[0],
                    registers,
                    spilled,
                    _innermost_loop(path.read_text()),
                )
            )
    return compiled, kernels
