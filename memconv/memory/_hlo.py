"""The text of a program that XLA has optimised: which operation, layer and line of the user's made each array."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from memconv._jaxprs import is_users

_PLANNER = str(Path(__file__).with_name("_targets.py"))
_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"  (ROOT )?%(\S+) = .*?[\]})] ([a-z][\w-]*)\((.*?)\)(?:, |$)")
_CALLED = re.compile(r"(?:calls|body|to_apply)=%([\w.-]+)")
_METADATA = re.compile(r'op_name="((?:[^"\\]|\\.)*)"(?:[^}]*?stack_frame_id=(\d+))?')
_PASSED_ON = {"bitcast", "copy", "opt-barrier", "reshape", "transpose", "async-done", "fusion-done"}
_NO_LAYERS = re.compile(r"while|body|cond|checkpoint|rematted_computation|closed_call|branch_\d+_fun|shard_map|")


@dataclasses.dataclass(frozen=True)
class _Instruction:
    opcode: str
    operands: list[str]
    computation: str
    called: str
    number: int  # Of a parameter, or of a tuple's element.
    path: str  # JAX's transforms, scopes and primitive.
    frame: int


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where an array comes from."""

    name: str
    layer: str
    source: str
    is_backward: bool
    is_recomputed: bool


class Program:
    def __init__(self, text: str) -> None:
        self._instructions: dict[str, _Instruction] = {}
        self._roots: dict[str, str] = {}
        self._callers: dict[str, str] = {}
        self._tables: dict[str, list[str]] = {}
        section = ""
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                self._add(match, line, section)
            elif match := _COMPUTATION.match(line):
                section = match[1]
            elif line in ("FileNames", "FunctionNames", "FileLocations", "StackFrames"):
                self._tables[section := line] = []
            elif line and section in self._tables:
                self._tables[section].append(line.partition(" ")[2])

    def _add(self, match: re.Match[str], line: str, computation: str) -> None:
        root, name, opcode, operands = match.groups()
        called, metadata = _CALLED.search(line, match.end()), _METADATA.search(line, match.end())
        number = operands if opcode == "parameter" else re.match(r"(?:index=(\d+))?", line[match.end() :])[1]  # type: ignore[index]
        self._instructions[name] = _Instruction(
            opcode,
            re.findall(r"%([\w.-]+)", operands),
            computation,
            called[1] if called else "",
            int(number or 0),
            metadata[1] if metadata else "",
            int(metadata[2] or 0) if metadata else 0,
        )
        if root:
            self._roots[computation] = name
        self._callers.update(dict.fromkeys(re.findall(r"(?:calls|body|condition|to_apply)=%([\w.-]+)", line), name))

    def _trail(self, name: str, index: tuple[int, ...]) -> Iterator[_Instruction]:
        """The instructions through which the array at `index` of a result has passed, back to the one that made it."""
        seen = set()
        while name in self._instructions:
            yield (step := self._instructions[name])
            is_new = (name, index) not in seen
            seen.add((name, index))
            if step.opcode == "get-tuple-element":
                name, index = step.operands[0], (step.number, *index)
            elif step.opcode == "tuple" and index:
                name, index = step.operands[index[0]], index[1:]
            elif step.opcode == "while":  # What its body passes on unchanged comes from before it.
                name = self._roots[step.called] if is_new else step.operands[0]
            elif step.opcode in ("fusion", "call") and is_new:
                name = self._roots[step.called]
            elif step.opcode == "parameter" and (caller := self._callers.get(step.computation)):
                is_loop = self._instructions[caller].opcode == "while"
                name = caller if is_loop else self._instructions[caller].operands[step.number]
            elif step.opcode.endswith("-start") and step.called and is_new:
                name, index = self._roots[step.called], index[1:]
            elif step.opcode == "dynamic-update-slice" and is_new:  # A loop stacks what its body computes.
                name = step.operands[1]
            elif step.opcode in _PASSED_ON and is_new:
                name = step.operands[0]
            else:
                return

    def _line(self, frame: int) -> str:
        """The innermost line of the user's in a stack frame and its callers. XLA prints a caller's number plus one."""
        while frame:
            location, parent = map(int, re.findall(r"=(\d+)", self._tables["StackFrames"][frame - 1]))
            file, function, line, *_ = map(int, re.findall(r"=(\d+)", self._tables["FileLocations"][location - 1]))
            path = _unquoted(self._tables["FileNames"][file - 1][1:-1])
            if path == _PLANNER:  # What lies beyond it asked for the plan.
                break
            if is_users(path):
                return f"{path}:{line} ({_unquoted(self._tables['FunctionNames'][function - 1][1:-1])})"
            frame = parent - 1
        return ""

    def argument_name(self, name: str) -> str:
        return _unquoted(self._instructions[name].path)

    def origin(self, name: str, index: tuple[int, ...]) -> Origin:
        trail = list(self._trail(name, index))
        step = next((step for step in reversed(trail) if step.frame), None)
        # XLA's own steps have no line. They take that of the last one in their fusion that has, or of an operand.
        if step is None and trail:
            last = trail[-1]
            nearby = (s for operand in last.operands for s in self._trail(operand, ()))
            step = next((s for s in nearby if s.frame), None)
        if step is None:
            return Origin(trail[-1].opcode if trail else name, "", "", False, False)
        path, (*scopes, primitive) = step.path.partition(";")[0], _names(step.path)
        line = self._line(step.frame) or self._line_of_layer(scopes)
        return Origin(primitive, "/".join(scopes), line, "transpose(" in path, "rematted_computation" in path)

    @functools.cached_property
    def _lines_by_layer(self) -> dict[tuple[str, ...], set[str]]:
        lines, line_of = collections.defaultdict(set), functools.cache(self._line)
        for path, frame in {(step.path, step.frame) for step in self._instructions.values()}:
            names, line = _names(path), line_of(frame)
            for depth in range(1, len(names)) if line else ():
                lines[tuple(names[:depth])].add(line)
        return lines

    def _line_of_layer(self, scopes: Sequence[str]) -> str:
        """The one line of a layer's other steps. JAX drops the callers of a checkpoint from its forward pass."""
        layers = (tuple(scopes[:depth]) for depth in range(len(scopes), 0, -1))
        lines = next(filter(None, map(self._lines_by_layer.get, layers)), set())
        return min(lines) if len(lines) == 1 else ""


def _names(path: str) -> list[str]:
    """The scopes in an operation's name, and last its primitive."""
    bare = re.sub(r"\w+\(|\)", "", re.sub(r"jit\([^()]*\)", "", _unquoted(path).partition(";")[0]))
    *scopes, primitive = bare.split("/")
    return [*dict.fromkeys(scope for scope in scopes if not _NO_LAYERS.fullmatch(scope)), primitive]


def _unquoted(text: str) -> str:
    """A string that XLA has printed with C's escapes."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode()
