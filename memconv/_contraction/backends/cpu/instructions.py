"""LLVM instructions for loops, for vectors in memory, and for the operations of a formula."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from memconv._contraction.backends.cpu.functions import LARGEST_ANGLE
from memconv._contraction.formula import Formula, Op

type Index = int | ir.Value
Values = list[ir.Value]

I32, I64, POINTER = ir.IntType(32), ir.IntType(64), ir.PointerType()
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor"}
_OTHERS = "abs bitcast_convert_type convert_element_type div fused max min moderate_angle neg not round select_n sqrt"

NATIVE = frozenset([*_COMPARISONS, *_SHIFTS, *_ARITHMETIC, *_OTHERS.split()])
# These call the C library for each lane.
LIBRARY = frozenset(["cos", "exp", "log", "sin"])


def element(dtype: Any) -> ir.Type:
    """bfloat16 is held as its bits."""
    return _FLOATS.get(np.dtype(dtype).name) or ir.IntType(1 if dtype == np.bool_ else 8 * np.dtype(dtype).itemsize)


def vector(dtype: Any, lanes: int) -> ir.VectorType:
    return ir.VectorType(element(dtype), lanes)


def constant(kind: ir.VectorType, value: Any) -> ir.Value:
    return kind([kind.element(value)] * kind.count)


def _indices(values: Sequence[int]) -> ir.Value:
    return ir.VectorType(I32, len(values))(list(values))


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{_SUFFIXES.get(str(kind.element), kind.element)}"


class Builder(ir.IRBuilder):
    """An index is a Python int where it is known, so that a loop of one step leaves no trace."""

    def index(self, value: Index) -> ir.Value:
        return I64(value) if isinstance(value, int) else value

    def plus(self, a: Index, b: Index, times: int = 1) -> Index:
        """a + b·times."""
        if isinstance(b, int):
            return a + b * times if isinstance(a, int) else self.add(a, I64(b * times)) if b * times else a
        return self.add(self.index(a), self.mul(b, I64(times))) if times else a

    def least(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.select(self.icmp_signed("<", x := self.index(a), y := self.index(b)), x, y)

    def loop(
        self, low: Index, high: Index, step: int, body: Callable[[Index, Values], Values], state: Values
    ) -> Values:
        """`state = body(i, state)` for i in `range(low, high, step)`."""
        if isinstance(low, int) and isinstance(high, int) and high - low <= step:
            return body(low, state) if low < high else state
        before, inside, after = self.block, self.append_basic_block(), self.append_basic_block()
        low, high = self.index(low), self.index(high)
        self.cbranch(self.icmp_signed("<", low, high), inside, after)
        self.position_at_end(inside)
        i, *carried = phis = [self.phi(value.type) for value in (low, *state)]
        new = [*body(i, carried), self.add(i, I64(step), flags=["nsw"])]
        self.cbranch(self.icmp_signed("<", new[-1], high), inside, after)
        last = self.block
        self.position_at_end(after)
        results = [self.phi(value.type) for value in state]
        for phi, old, value in zip([*phis, *results], [low, *state, *state], new[-1:] + 2 * new[:-1], strict=True):
            phi.add_incoming(old, before)
            phi.add_incoming(value, last)
        return results

    def intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [a.type for a in args])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), args)

    def math(self, name: str, *args: ir.Value) -> ir.Value:
        return self.intrinsic(f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)

    def offset(self, pointer: ir.Value, dtype: Any, count: Index) -> ir.Value:
        return self.gep(pointer, [self.index(count)], inbounds=True, source_etype=element(dtype))

    def splat(self, scalar: ir.Value, lanes: int) -> ir.Value:
        one = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.lanes(one, [0] * lanes)

    def lanes(self, value: ir.Value, chosen: Sequence[int]) -> ir.Value:
        return self.shuffle_vector(value, value, _indices(chosen))

    def mask(self, count: int, lanes: int) -> ir.Value:
        return vector(np.bool_, lanes)([int(i < count) for i in range(lanes)])

    def read(self, pointer: ir.Value, dtype: Any, count: int, lanes: int) -> ir.Value:
        """`count` entries and then zeros; or with a count of 0, one entry in every lane. Half precision is widened."""
        kind = vector(dtype, lanes)
        if count == 0:
            value = self.splat(self.load(pointer, typ=kind.element), lanes)
        elif count == lanes:
            value = self.load(pointer, align=np.dtype(dtype).itemsize, typ=kind)
        else:
            name = f"llvm.masked.load.{_suffix(kind)}.p0"
            value = self.intrinsic(name, kind, pointer, self.mask(count, lanes), kind(None))
        if dtype == jnp.bfloat16:
            bits = vector(np.int32, lanes)
            return self.bitcast(self.shl(self.zext(value, bits), constant(bits, 16)), vector(np.float32, lanes))
        return self.fpext(value, vector(np.float32, lanes)) if dtype == np.float16 else value

    def write(self, pointer: ir.Value, value: ir.Value, count: int) -> None:
        """The first `count` lanes."""
        if count in (1, value.type.count):
            self.store(self.lanes(value, [0]) if count == 1 else value, pointer, align=4)
        else:
            name = f"llvm.masked.store.{_suffix(value.type)}.p0"
            self.intrinsic(name, ir.VoidType(), value, pointer, self.mask(count, value.type.count))

    def combined(self, combine: str, a: ir.Value, b: ir.Value, fuse: bool = False) -> ir.Value:
        """The sum, maximum or minimum of floats. A NaN wins."""
        if combine == "sum":
            return self.fadd(a, b, flags=["contract"] * fuse)
        a, b = (b, a) if isinstance(b, ir.Constant) else (a, b)  # Then the test for NaN folds away.
        chosen = self.select(self.fcmp_ordered(">" if combine == "max" else "<", a, b), a, b)
        return self.select(self.fcmp_ordered("ord", a, a), chosen, a)

    def across(self, combine: str, value: ir.Value) -> ir.Value:
        """All lanes combined into one."""
        while half := value.type.count // 2:
            value = self.combined(combine, self.lanes(value, range(half)), self.lanes(value, range(half, 2 * half)))
        return value

    def unknown(self, value: ir.Value, *after: ir.Value) -> ir.Value:
        """`value`, about which LLVM knows nothing, at no cost. It is not ready until `after` are."""
        register, args = "v" if self.module.triple.startswith("x86") else "w", [value, *after]
        kind = ir.FunctionType(value.type, [a.type for a in args])
        return self.asm(kind, "", f"={register},0" + f",{register}" * len(after), args, side_effect=bool(after))

    def convert(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        """A float, as one that may be wider."""
        return self.fpext(value, vector(dtype, value.type.count))

    def formula(self, formula: Formula, groups: Sequence[Values]) -> Values:
        values, lanes = Values(), groups[0][0].type.count
        for index, op in enumerate(formula.ops):
            if op.name == "operand":
                values.append(groups[op.place[0]][op.place[1]])
            else:
                values.append(self.operation(formula.ops, index, [values[i] for i in op.args], lanes, fuse=True))
        return [values[i] for i in formula.results]

    def operation(self, ops: Sequence[Op], index: int, args: Values, lanes: int, fuse: bool) -> ir.Value:
        """`fuse` allows a product and a sum to round as one."""
        op = ops[index]
        kind = vector(op.dtype, lanes)
        if op.name == "constant":
            return constant(kind, op.value.item())
        a, source = args[0], ops[op.args[0]].dtype
        if op.name == "select_n":
            for case, value in enumerate(args[2:], 1):
                chosen = a if source == np.bool_ else self.icmp_signed(">=", a, constant(a.type, case))
                args[1] = self.select(chosen, value, args[1])
            return args[1]
        if op.name == "bitcast_convert_type":
            return self.bitcast(a, kind)
        if op.name == "convert_element_type":
            return self._converted(a, source, op.dtype)
        return self._of_floats(op, args, fuse) if source.kind == "f" else self._of_integers(op, args, source)

    def _converted(self, a: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        kind = vector(target, a.type.count)
        if target == np.bool_:
            return (self.fcmp_unordered if source.kind == "f" else self.icmp_signed)("!=", a, a.type(None))
        if source.kind == "f" and target.kind != "f":
            name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat.{_suffix(kind)}.{_suffix(a.type)}"
            return self.intrinsic(name, kind, a)
        if source.kind == "f":
            return (self.fpext if target.itemsize > source.itemsize else self.fptrunc)(a, kind)
        if target.kind == "f":
            return (self.sitofp if source.kind == "i" else self.uitofp)(a, kind)
        if kind.element.width <= a.type.element.width:
            return self.trunc(a, kind)
        return (self.sext if source.kind == "i" else self.zext)(a, kind)

    def _of_floats(self, op: Op, args: Values, fuse: bool) -> ir.Value:
        match op.name:
            case "add" | "sub" | "mul" | "div":
                return getattr(self, f"f{op.name}")(*args, flags=["contract"] * fuse)
            case "neg":
                return self.fneg(*args)
            case "max" | "min":
                return self.combined(op.name, args[0], args[1])
            case "round":
                return self.math("roundeven" if dict(op.params)["rounding_method"] else "round", *args)
            case "moderate_angle":
                return self._moderate_angle(*args)
            case name if name in _COMPARISONS:
                return (self.fcmp_unordered if name == "ne" else self.fcmp_ordered)(_COMPARISONS[name], *args)
        return self.math({"abs": "fabs", "fused": "fma"}.get(op.name, op.name), *args)

    def _of_integers(self, op: Op, args: Values, source: np.dtype) -> ir.Value:
        a, b, kind, signed = args[0], args[-1], args[0].type, source.kind == "i"
        compare, zero, ones = self.icmp_signed if signed else self.icmp_unsigned, kind(None), constant(kind, -1)
        match op.name:
            case "not":
                return self.xor(a, ones)
            case "neg":
                return self.sub(zero, a)
            case "abs":
                return self.select(compare("<", a, zero), self.sub(zero, a), a)
            case "max" | "min":
                return self.select(compare(">" if op.name == "max" else "<", a, b), a, b)
            case "div":  # As in XLA, nothing traps.
                by_zero, negates = compare("==", b, zero), compare("==", b, ones if signed else zero)
                safe = self.select(self.or_(by_zero, negates), constant(kind, 1), b)
                quotient = (self.sdiv if signed else self.udiv)(a, safe)
                return self.select(by_zero, ones, self.select(negates, self.sub(zero, a), quotient))
            case name if name in _SHIFTS:
                most = constant(kind, kind.element.width - 1)
                beyond = self.ashr(a, most) if name == "shift_right_arithmetic" else zero
                return self.select(self.icmp_unsigned(">", b, most), beyond, getattr(self, _SHIFTS[name])(a, b))
            case name if name in _COMPARISONS:
                return compare(_COMPARISONS[name], a, b)
        return getattr(self, _ARITHMETIC[op.name])(a, b)

    def _moderate_angle(self, x: ir.Value) -> ir.Value:
        """A rare branch hands huge angles to the C library."""
        huge = self.fcmp_ordered(">", self.math("fabs", x), constant(x.type, LARGEST_ANGLE))
        bits, before = self.bitcast(huge, ir.IntType(x.type.count)), self.block
        with self.if_then(self.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
            if (name := f"{self.function.name}.angle.{x.type.count}") not in self.module.globals:
                function = ir.Function(self.module, ir.FunctionType(x.type, [x.type]), name)
                inner, (angle,) = Builder(function.append_basic_block()), function.args
                inner.ret(inner.math("atan2", inner.math("sin", angle), inner.math("cos", angle)))
            reduced, rare = self.select(huge, self.call(self.module.globals[name], [x]), x), self.block
        result = self.phi(x.type)
        result.add_incoming(x, before)
        result.add_incoming(reduced, rare)
        return result
