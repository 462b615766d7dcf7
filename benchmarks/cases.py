"""The list of cases: each a piece of work with the table it stands in and the targets it answers to."""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from typing import Literal

from benchmarks import targets
from benchmarks.contenders import CONTENDERS, OURS, Contender
from benchmarks.targets import Target
from benchmarks.terms import CUSTOM
from benchmarks.work import Conv, Dense, Loop, Step, Tied, Work
from memconv import symmetry

Size = Literal["tiny", "default", "full"]

# Work of fewer terms is quick in any form, and any form may win on it.
_FEW_TERMS = 5e7


@dataclasses.dataclass(frozen=True)
class Case:
    """A piece of work, and how it is run and judged.

    Attributes:
        cpu_batch: the batch of the default run on a CPU, if the whole one would take minutes.
        every_peer: whether the forms that are known to be slow run too.
        alone: memconv runs once, with no peer and no reference, while nothing else compiles.
        cut_from: the whole batch, if `work` has a smaller one.
    """

    name: str
    table: str
    work: Work
    targets: tuple[Target, ...] = (targets.NEVER_BEHIND,)
    cpu_batch: int | None = None
    every_peer: bool = False
    alone: bool = False
    cut_from: int | None = None

    def entrants(self, platform: str, asked_for: Sequence[str] = ()) -> list[Contender]:
        if self.alone:
            return [OURS]
        every_peer = self.every_peer or self.work.terms <= _FEW_TERMS
        able = [c for c in CONTENDERS if c.applies(self.work) and platform in c.platforms]
        wanted = {*asked_for, *(name for t in self.targets if platform in t.platforms for name in t.rivals)}
        return [c for c in able if every_peer or platform not in c.slow_on or c.name in wanted]


def _headline() -> Iterator[Case]:
    table = "Similarity and adder layers beside every peer"
    layer = Conv("similarity", 128, (32, 32), 64, (3, 3), 64)
    variants = {
        "similarity": (layer, (targets.SIMILARITY_OVER_PLAIN, *targets.WIDE_LAYER)),
        "adder": (dataclasses.replace(layer, op="adder"), targets.WIDE_LAYER),
        "squared": (dataclasses.replace(layer, metric="squared_l2"), (targets.NEVER_BEHIND,)),
    }
    return (Case(name, table, *variant, cpu_batch=8, every_peer=True) for name, variant in variants.items())


def _resnet_layers(op: str, image: int, batch: int) -> Iterator[Case]:
    """Each distinct layer of a similarity network, or each distinct 3×3 layer of an adder network's body."""
    small = image == 32
    body = Step(op, batch, size=image if small else image // 4).layers()
    layers = [layer for path, layer in body.items() if "stem" not in path and isinstance(layer, Conv)]
    if op == "similarity":
        layers.insert(0, Conv(op, batch, (image, image), 3, (3, 3) if small else (7, 7), 64, 1 if small else 2))
    for layer in dict.fromkeys(layers):
        is_wide = layer.window == (3, 3) and layer.channels >= 64
        if op == "adder" and not is_wide:
            continue
        yield Case(
            f"{op}-{image}-{layer.window[0]}x{layer.window[0]}-{layer.channels}-{layer.features}",
            f"Layers of the {op} ResNet-18 at {image}×{image}",
            layer,
            targets.WIDE_LAYER if is_wide else (targets.NEVER_BEHIND,),
            cpu_batch=batch // 8 if layer.terms > 1e9 else None,
        )


def _steps(platform: str) -> Iterator[Case]:
    table = "Training steps"
    for conv in ("similarity", "adder"):
        goals = (targets.STEP, targets.FIRST_STEP) if platform == "gpu" else (targets.STEP,)
        more = (targets.SIMILARITY_STEP,) * (conv == "similarity")
        yield Case(f"step-{conv}", table, Step(conv, 128), (*goals, *more), cpu_batch=8)
    yield Case("step-squared", table, Step("similarity", 128, "squared_l2"), cpu_batch=8)
    for conv in ("distance", "mirror", "p4"):
        yield Case(f"step-{conv}", table, Step(conv, 128), cpu_batch=8)
    if platform == "cpu":
        yield Case("first-step", table, Step("similarity", 128), (targets.FIRST_STEP,), alone=True)


def _distances() -> Iterator[Case]:
    table = "Distances and shapelets"
    layer = Conv("distance", 128, (1000,), 5, (10,), 200, padding="VALID", metric="l2", per_channel=True)
    yield Case("distance", table, layer, (targets.DISTANCE_OVER_PLAIN, *targets.UNREDUCED))
    for reduce in ("min", "mean", "softmin"):
        work, goals = dataclasses.replace(layer, reduce=reduce), (targets.REDUCED, targets.DISTANCE_OVER_PLAIN)
        yield Case(f"distance-{reduce}", table, work, goals, every_peer=reduce == "min")
    shapelets = dataclasses.replace(layer, channels=1, window=(100,), per_channel=False, reduce="min")
    yield Case("shapelets", table, shapelets, (targets.REDUCED,))
    yield Case("shapelets-l1", table, dataclasses.replace(shapelets, metric="l1"))
    yield Case("far-from-zero", table, dataclasses.replace(layer, batch=4, per_channel=False, mean=1000.0))


def _custom_terms() -> Iterator[Case]:
    for name in CUSTOM:
        layer = Conv("custom", 32, (32, 32), 64, (3, 3), 64, metric=name)
        yield Case(f"custom-{name}", "Custom terms", layer, (targets.CUSTOM,), cpu_batch=2, every_peer=True)


def _tied_weights() -> Iterator[Case]:
    table, dense = "Tied weights and the loop", Dense(128, 2048)
    entries, bank = dense.features**2, Conv("ordinary", 32, (8, 8), 256, (3, 3), 256)
    mirror = Tied(symmetry.Mirror((0, 1)), Dense(128, 4096))
    yield Case("tied-mirror", table, mirror, (targets.MIRROR_OVER_DENSE, *targets.STRUCTURED))
    structured = {
        "transpose": Tied(symmetry.Transpose(), dense),
        "circulant": Tied(symmetry.Circulant(), dense),
        "toeplitz": Tied(symmetry.Toeplitz(), dense),
        "p4": Tied(symmetry.P4(lift=False), bank),
        "p4m": Tied(symmetry.P4M(lift=False), bank),
    }
    looked_up = {
        "hashed": symmetry.Hashed(entries // 4, 0),
        "indexed": entries // 4,
        "indexed-distinct": entries,
        "indexed-one-value": 1,
    }
    yield from (Case(f"tied-{name}", table, work, targets.STRUCTURED) for name, work in structured.items())
    yield from (Case(f"tied-{name}", table, Tied(s, dense), targets.LOOKED_UP) for name, s in looked_up.items())
    yield Case("loop", table, Loop(30, 10, 1024))
    yield Case("loop-tanh", table, Loop(30, 10, 1024, tanh=True))


def _random_layer(rng: random.Random, op: str) -> Conv:
    """A layer of about 400 million terms."""
    rank = rng.randint(1, 3)
    spatial = tuple(rng.randint(*{1: (50, 700), 2: (7, 45), 3: (5, 14)}[rank]) for _ in range(rank))
    window = tuple(rng.randint(1, {1: 15, 2: 5, 3: 3}[rank]) for _ in range(rank))
    metric = "l2" if op == "distance" else "l1"
    layer = Conv(op, 1, spatial, rng.randint(2, 100), window, rng.randint(5, 150), rng.randint(1, 2), metric=metric)
    return dataclasses.replace(layer, batch=min(512, max(1, round(4e8 / layer.terms))))


def _other_shapes(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    layers = {
        "batch-1": Conv("similarity", 1, (32, 32), 64, (3, 3), 64),
        "3-channels": Conv("adder", 32, (64, 64), 3, (5, 5), 32),
        "odd-sizes": Conv("similarity", 13, (29, 31), 37, (3, 3), 53),
        "groups": Conv("similarity", 32, (16, 16), 128, (3, 3), 128, groups=8),
        "depthwise": Conv("similarity", 32, (28, 28), 128, (3, 3), 128, groups=128),
        "3-d": Conv("similarity", 4, (16, 16, 16), 16, (3, 3, 3), 32),
        "bfloat16": Conv("similarity", 32, (16, 16), 64, (3, 3), 64, dtype="bfloat16"),
        **{f"random-{op}": _random_layer(rng, op) for op in ("similarity", "adder", "distance")},
    }
    return (Case(name, "Other shapes", layer) for name, layer in layers.items())


def _tiny_conv(layer: Conv) -> Conv:
    return dataclasses.replace(
        layer,
        batch=min(layer.batch, 2),
        spatial=(5,) * len(layer.spatial),
        window=tuple(min(taps, 3) for taps in layer.window),
        channels=min(layer.channels, 8),
        features=min(layer.features, 8),
        groups=min(layer.groups, 8),
    )


def _tiny(work: Work) -> Work:
    """The same kind of work, small enough to try the harness on."""
    match work:
        case Conv():
            return _tiny_conv(work)
        case Tied(layer=Conv() as layer):
            return Tied(work.symmetry, _tiny_conv(layer))
        case Tied(symmetry=symmetry.Hashed()):
            return Tied(symmetry.Hashed(16, 0), Dense(2, 8))
        case Tied():
            return Tied(min(work.symmetry, 64) if isinstance(work.symmetry, int) else work.symmetry, Dense(2, 8))
        case Step():
            return dataclasses.replace(work, batch=4, width=4, blocks=(1, 1), size=6)
        case Loop():
            return Loop(3, 2, 4, work.tanh)
    return work


def _with_common_targets(case: Case) -> Case:
    can_expand = any(c.role == "inexact" and c.applies(case.work) for c in CONTENDERS)
    common = (targets.EXPANDED,) * can_expand + (targets.TEMPORARIES,) * isinstance(case.work, Conv)
    return dataclasses.replace(case, targets=(*case.targets, *common))


def _sized(case: Case, platform: str, size: Size) -> Case:
    if size == "tiny":
        return dataclasses.replace(case, work=_tiny(case.work))
    if size == "full":
        return dataclasses.replace(case, every_peer=True)
    if platform == "gpu" or case.cpu_batch is None or isinstance(case.work, Tied):
        return case
    return dataclasses.replace(
        case, work=dataclasses.replace(case.work, batch=case.cpu_batch), cut_from=case.work.batch
    )


def all_cases(platform: str, size: Size = "default", seed: int = 0) -> list[Case]:
    """Every case, in the order of running. Names do not depend on `size` or `seed`."""
    cases = [*_steps(platform), *_headline(), *_distances(), *_custom_terms(), *_tied_weights(), *_other_shapes(seed)]
    for network in (("similarity", 32, 128), ("adder", 32, 128), ("similarity", 224, 32)):
        cases += _resnet_layers(*network)
    return [_sized(_with_common_targets(case), platform, size) for case in cases]
