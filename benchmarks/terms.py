"""The custom terms of the benchmark: those of docs/custom-terms.md, for JAX's array namespace or PyTorch's."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Custom(NamedTuple):
    """`term(xp, x, *params)`. A parameter is "normal" or "positive" and as large as the kernel, or an "exponent" for
    each filter."""

    term: Callable[..., Any]
    params: tuple[str, ...]
    combine: Literal["sum", "max", "logsumexp"] = "sum"


def _wavelet(xp: Any, x: Any, centre: Any, rate: Any, weight: Any) -> Any:
    square = ((x - centre) * rate) ** 2
    return weight * (1 - square) * xp.exp(-square / 2)


CUSTOM = {
    "dilation": Custom(lambda xp, x, height: x + height, ("normal",), "max"),
    "gaussian": Custom(lambda xp, x, centre, weight: weight * xp.exp(-((x - centre) ** 2)), ("normal", "normal")),
    "p-norm": Custom(lambda xp, x, centre, p: ((x - centre) ** 2 + 1e-6) ** (p / 2), ("normal", "exponent")),
    "mex": Custom(lambda xp, x, offset, beta: beta * (x + offset), ("normal", "exponent"), "logsumexp"),
    "kan": Custom(_wavelet, ("normal", "positive", "normal")),
    "l1": Custom(lambda xp, x, template, weight: weight * xp.abs(x - template), ("normal", "normal")),
}
