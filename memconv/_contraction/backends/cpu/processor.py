"""The vector units for which loops can be generated."""

import dataclasses
import functools

import llvmlite.binding as llvm

# The features that each needs, the bytes in a register, and how many registers there are.
_UNITS = (
    ({"avx512f", "avx512dq", "avx512bw", "avx512vl"}, 64, 32),
    ({"avx2", "fma", "f16c"}, 32, 16),
)
_NEON = 16, 32


@dataclasses.dataclass(frozen=True)
class Processor:
    """An LLVM target."""

    triple: str
    name: str
    features: str

    @functools.cached_property
    def registers(self) -> tuple[int, int] | None:
        """The bytes in a vector register and the number of registers, or None without AVX-512, AVX2 or NEON."""
        if self.triple.startswith(("aarch64", "arm64")):
            return _NEON
        present = {feature[1:] for feature in self.features.split(",") if feature.startswith("+")}
        return next(((size, count) for needed, size, count in _UNITS if needed <= present), None)

    def target_machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.name, self.features, opt=2, jit=True)


@functools.cache
def host() -> Processor:
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
