"""What happens to an image between its file and the network, in training and afterwards."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, ConfigDict

from memconv.models._arrays import AmbiguousError, Layout, Range, as_batch, check_units, convert
from memconv.models._errors import UnreadableError
from memconv.models._images import Shape, conform, read_image


class Preprocessing(BaseModel):
    """The shape, units and statistics of a run's training images.

    Attributes:
        shape: height, width and channels.
        black, white: the training data's values for no light and for full light, such as 0 and 255.
        mean, std: of each channel over the training images, in the same units.
        eight_bits: whether deeper image files are rounded to 8 bits, as in runs that began in format 1.

    >>> Preprocessing(shape=(1, 1, 1), mean=(128,), std=(64,)).normalize([[[192]]]).item()
    1.0
    """

    model_config = ConfigDict(frozen=True)

    shape: Shape
    black: float = 0
    white: float = 255
    mean: tuple[float, ...]
    std: tuple[float, ...]
    eight_bits: bool = False

    def normalize(self, images: jax.typing.ArrayLike) -> jax.Array:
        """(images − mean) / std in float32, for images of (..., channels) in the training data's units."""
        images = jnp.asarray(images, jnp.float32)
        mean, std = (jnp.broadcast_to(np.float32(values), images.shape) for values in (self.mean, self.std))
        return (images - mean) / std

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Pixels that run from 0 to 255, as float32 in the training data's units."""
        return convert(pixels, (0, 255), (self.black, self.white))

    def from_array(self, images: np.ndarray, range: Range | None = None) -> np.ndarray:
        """Images whose black and white are `range`, in the training data's units.

        Without `range` they must be in those units already, and values that do not look so raise a `ValueError`.
        """
        if range is not None:
            return convert(images, range, (self.black, self.white))
        check_units(images, (self.black, self.white), self.mean, self.std)
        return images

    def read(self, path: str | Path, *, layout: Layout = "auto", range: Range | None = None) -> np.ndarray:
        """The images in a file as float32 of (count, *shape), in the training data's units.

        Args:
            path: an image file, or a `.npy` file of one image or of a batch.
            layout: where an array has its channels, if its shape does not tell.
            range: an array's values for black and for white, if they are not the training data's.

        Raises:
            UnreadableError: if the file is damaged, or an array's layout or units are in doubt.
        """
        path = Path(path)
        if path.suffix.lower() != ".npy":
            return self.from_pixels(read_image(path, self.shape, eight_bits=self.eight_bits)[None])
        try:
            images = as_batch(np.lib.format.open_memmap(path, mode="r"), layout, self.shape, may_be_single=True)
            if not images.size or not np.isfinite(images).all():
                raise ValueError("it holds NaN or infinity" if images.size else "it is empty")
            images = self.from_array(images, range)
            return conform(images if images.dtype == np.uint8 else images.astype(np.float32), self.shape).astype("f4")
        except AmbiguousError as error:
            raise UnreadableError(f"{path}: {error.advice('--{}={}')}") from error
        except (OSError, ValueError, EOFError) as error:
            raise UnreadableError(f"{path}: cannot read the array: {error}") from error
