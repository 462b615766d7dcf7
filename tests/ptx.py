"""Runs a kernel's PTX in NumPy, with all threads side by side.

Pallas's interpreter skips `pallas_kernels/addressing.py`, and knows nothing of which thread holds what. This runs the
code that a card would get, and checks that each access is aligned and lies inside an array.
"""

import collections
import operator
import re

import jax.numpy as jnp
import numpy as np

THREADS = 128
_ARRAY_BITS = 40  # An address is an array's number, and an offset of so many bits.
_UNSET = 0x7FC07FC07FC07FC0  # NaN in every float type.
_WITHOUT_EFFECT = ("bar", "fence", "prefetch", "cp")
_TESTS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_TESTS |= {"ne": lambda a, b: (a < b) | (a > b), "num": lambda a, b: (a == a) & (b == b)}
_TESTS |= {"nan": lambda a, b: (a != a) | (b != b)}
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.inv,
    "mov": np.copy,
    "cvta": np.copy,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: a**-0.5,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "bfe": lambda a, start, bits: (a << (8 * a.itemsize - start - bits)) >> (8 * a.itemsize - bits),
}


def _dtype(name):
    if name in ("pred", "bf16"):
        return np.dtype({"pred": bool, "bf16": jnp.bfloat16}[name])
    return np.dtype({"b": "u", "s": "i"}.get(name[0], name[0]) + str(int(name[1:]) // 8))


def _parsed(ptx):
    """The instructions, as (guard, the opcode's parts, operands), and the place of each label."""
    code, labels = [], {}
    body = ptx[ptx.index("\n{", ptx.index(".entry")) + 2 :].partition("\n}")[0]
    for statement in re.sub(r"//.*|^\s*\.(loc|reg|pragma).*", "", body, flags=re.M).split(";")[:-1]:
        labels |= dict.fromkeys(re.findall(r"(\$\w+):", statement), len(code))
        guard, opcode, rest = re.fullmatch(r"(?:[\s{}]|\$\w+:)*(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
        code.append((guard, opcode.split("."), re.findall(r"\{[^}]*\}|\[[^]]*\]|[^\s,]+", rest)))
    return code, labels


class _Machine:
    """Registers hold bits, as uint64. An instruction acts on the threads in `on`."""

    def __init__(self, blocks, arrays):
        self.memory = [a.reshape(-1).view(np.uint8) for a in arrays]
        self.threads = self.on = np.arange(blocks * THREADS)
        self.registers = collections.defaultdict(lambda: np.full(len(self.threads), _UNSET, np.uint64))
        self.registers["%ctaid.x"], self.registers["%tid.x"] = np.divmod(self.threads.astype(np.uint64), THREADS)

    def get(self, name, kind):
        dtype = _dtype(kind)
        if name.startswith("!"):
            return ~self.get(name[1:], kind)
        if name.startswith("{"):
            parts = re.findall(r"[^\s,{}]+", name)
            bits = 8 * dtype.itemsize // len(parts)
            return sum(self.get(part, f"b{bits}").astype(dtype) << i * bits for i, part in enumerate(parts))
        if name.startswith("%"):
            bits = self.registers[name][self.on]
        elif parameter := re.search(r"_param_(\d+)$", name):
            bits = np.full(len(self.on), int(parameter[1]) + 1 << _ARRAY_BITS, np.uint64)
        else:
            bits = np.full(len(self.on), int(re.sub("^0[fd]", "0x", name), 0) % 2**64, np.uint64)
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, name, value):
        names = re.findall(r"[^\s,{}]+", name)
        bits = value.astype(np.int64) if value.dtype.kind == "i" else value.view(f"u{value.itemsize}")
        for i, part in enumerate(names):
            self.registers[part][self.on] = bits.astype(np.uint64) >> i * 8 * value.itemsize // len(names)

    def cells(self, operand, dtype, count):
        """The array that `count` values at an address lie in, and each thread's index into it."""
        base, _, offset = operand.strip("[] ").partition("+")
        address = self.get(base, "s64") + int(offset or 0)
        (number,), offsets = np.unique(address >> _ARRAY_BITS), address % 2**_ARRAY_BITS
        memory, size = self.memory[number - 1], dtype.itemsize * count
        assert number > 0 and (offsets < len(memory)).all(), f"{operand} is out of bounds"
        assert not (offsets % size).any(), f"{operand} is misaligned"
        return memory.view(dtype), offsets // dtype.itemsize

    def access(self, op, kind, operands):
        address, registers = operands[::-1] if op == "ld" else operands
        names = re.findall(r"[^\s,{}]+", registers)
        memory, index = self.cells(address, _dtype(kind), len(names))
        for i, name in enumerate(names):
            if op == "ld":
                self.set(name, memory.take(index + i, mode="clip"))  # LLVM widens three loads to a vector of four.
            elif op == "st":
                memory[index + i] = self.get(name, kind)
            else:
                np.add.at(memory, index + i, self.get(name, kind))

    def result(self, op, modes, operands):
        kind = modes[-1]
        if op == "cvt" and modes[-2].endswith("x2"):
            high, low = (self.get(name, kind).astype(_dtype(modes[-2][:-2])).view("u2") for name in operands)
            return high.astype("u4") << 16 | low
        if op == "cvt":
            return self.get(operands[0], kind).astype(_dtype(modes[-2]))
        if kind.endswith("x2"):
            return _ARITHMETIC[op](*(self.get(name, "b32").view(_dtype(kind[:-2])) for name in operands)).view("u4")
        if op == "selp":
            return np.where(self.get(operands[2], "pred"), *(self.get(name, kind) for name in operands[:2]))
        if op == "setp":
            a, b = (self.get(name, kind) for name in operands[:2])
            holds = _TESTS[modes[0]](a, b) if modes[0] in _TESTS else _TESTS[modes[0][:-1]](a, b) | _TESTS["nan"](a, b)
            return _ARITHMETIC[modes[1]](holds, self.get(operands[2], "pred")) if operands[2:] else holds
        if op == "shfl":
            assert len(self.on) == 32 * len(np.unique(self.on // 32)), "a warp's threads have parted"
            lane, own = self.get(operands[1], "s32"), np.arange(len(self.on))
            return self.get(operands[0], kind)[own ^ lane if "bfly" in modes else own // 32 * 32 + lane]
        if op in ("shl", "shr"):
            a = self.get(operands[0], kind)
            return (operator.lshift if op == "shl" else operator.rshift)(
                a, self.get(operands[1], "u32").astype(a.dtype)
            )
        if op == "prmt":
            a, b, selectors = (self.get(name, kind).astype(np.uint64) for name in operands)
            assert not (selectors & 0x8888).any()
            return sum(((b << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i for i in range(4))
        if {"wide", "hi"} & set(modes):
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            a, b = (self.get(name, kind).astype(_dtype(wide)) for name in operands[:2])
            return (a * b >> int(kind[1:]) * ("hi" in modes)) + (self.get(operands[2], wide) if operands[2:] else 0)
        return _ARITHMETIC[op](*(self.get(name, kind) for name in operands))

    def execute(self, opcode, operands):
        op, *modes = opcode
        if op == "elect":
            self.set(operands[0].partition("|")[2], self.on % 32 == 0)
        elif op == "ld" and modes[0].startswith("param"):
            self.set(operands[0], self.get(operands[1].strip("[]"), "b64"))
        elif op in ("ld", "st", "red"):
            self.access(op, modes[-1], operands)
        elif op not in _WITHOUT_EFFECT:
            self.set(operands[0], self.result(op, modes, operands[1:]))


def _parameters(passes):
    """Which buffer each of a kernel's parameters is. The host's code passes them in an order of its own."""
    host, _, launch = passes.rpartition("gpu.launch_func")
    host = host.rpartition("IR Dump")[2]
    loads = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    numbers = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    return [int(numbers.get(loads.get(name), 0)) for name in re.findall(r"(%\w+) :", re.search(r"args\(.*", launch)[0])]


def run(dump, blocks, buffers):
    """Run the kernel whose PTX Mosaic dumped, which changes `buffers`."""
    arrays = [buffers[i] for i in _parameters(dump.with_suffix(".mlir-passes.log").read_text())]
    (code, labels), machine = _parsed(dump.read_text()), _Machine(blocks, arrays)
    places = np.zeros(len(machine.threads), int)
    with np.errstate(all="ignore"):
        while (place := places.min()) < len(code):  # Of threads that have parted, those behind go first.
            guard, opcode, operands = code[place]
            machine.on = np.flatnonzero(places == place)
            places[machine.on] += 1
            if guard:
                machine.on = machine.on[machine.get(guard, "pred")]
            if opcode[0] in ("bra", "ret"):
                places[machine.on] = labels[operands[0]] if operands else len(code)
            elif len(machine.on):
                machine.execute(opcode, operands)
