"""Each symmetry written as a NumPy table of positions in `free.ravel()`, from its definition."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from memconv.symmetry import P4, P4M, Circulant, Hashed, Indexed, Mirror, Toeplitz, Transpose


@dataclasses.dataclass
class EqualRows:
    """A user's symmetry: two methods, no base class, and not even hashable."""

    def free_shape(self, shape):
        return shape[1:]

    def expand(self, free, shape):
        return jnp.broadcast_to(free, shape)


def _scramble(word):
    word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
    word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
    return word ^ word >> 16


def _packed(i, j, n):
    i, j, first = max(i, j), min(i, j), (n + 1) // 2
    if i < first:
        return i, j
    return (j, n // 2 + 1 + i - first) if j < first else (j - first, 1 + i - first)


def _matrix(element):
    """A group element's action on (row, column) offsets from the centre."""
    turn, flip = np.array([[0, -1], [1, 0]]), np.array([[1, 0], [0, -1]])
    return np.linalg.matrix_power(flip, element // 4) @ np.linalg.matrix_power(turn, element % 4)


def compose(g, h, *, invert_first=False):
    product = (_matrix(g).T if invert_first else _matrix(g)) @ _matrix(h)
    return next(element for element in range(8) if (_matrix(element) == product).all())


def _source(symmetry, at, shape):
    match symmetry:
        case Mirror(axes):
            mirrored = [axis % len(shape) for axis in axes]
            return [min(i, shape[axis] - 1 - i) if axis in mirrored else i for axis, i in enumerate(at)]
        case Transpose():
            return *at[:-2], *_packed(*at[-2:], shape[-1])
        case Circulant():
            return *at[:-2], (at[-2] - at[-1]) % shape[-1]
        case Toeplitz():
            return *at[:-2], at[-2] - at[-1] + shape[-1] - 1
        case P4() | P4M():
            size, centre = symmetry.group_size, (shape[0] - 1) / 2
            (channel, h), (feature, g) = divmod(at[2], size), divmod(at[3], size)
            tap = _matrix(g).T @ (np.array(at[:2]) - centre) + centre
            channel = at[2] if symmetry.lift else channel * size + compose(g, h, invert_first=True)
            return *tap.astype(int), channel, feature
        case Hashed(size, seed):
            flat = int(np.ravel_multi_index(at, shape))
            return (_scramble((flat * 0x9E3779B1 + _scramble(seed)) % 2**32) % size,)
        case Indexed(index):
            return (index(*at) if callable(index) else np.asarray(index)[at],)
    return at[1:]


def positions(symmetry, shape):
    sources = [_source(symmetry, at, shape) for at in itertools.product(*map(range, shape))]
    return np.ravel_multi_index(tuple(np.array(sources).T), symmetry.free_shape(shape)).reshape(shape)


def table(shape, size=7):
    return Indexed(np.random.default_rng(0).integers(0, size, shape), size)


def normal(seed, shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
