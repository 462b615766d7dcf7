"""What happens to an image between its file and the network, in training and afterwards."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, ConfigDict

from memconv.models._errors import UnreadableError
from memconv.models._images import Shape, conform, read_image


class Preprocessing(BaseModel):
    """The shape, units and statistics of a run's training images.

    Attributes:
        shape: height, width and channels.
        black, white: the training data's values for no light and for full light, such as 0 and 255.
        mean, std: of each channel over the training images, in the same units.
    """

    model_config = ConfigDict(frozen=True)

    shape: Shape
    black: float = 0
    white: float = 255
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def normalize(self, images: jax.typing.ArrayLike) -> jax.Array:
        """(images − mean) / std in float32, for images of (..., channels) in the training data's units."""
        images = jnp.asarray(images, jnp.float32)
        mean, std = (jnp.broadcast_to(np.float32(values), images.shape) for values in (self.mean, self.std))
        return (images - mean) / std

    def from_pixels[Array: (np.ndarray, jax.Array)](self, pixels: Array) -> Array:
        """Pixels that run from 0 to 255, as float32 in the training data's units."""
        return self.black + pixels.astype(np.float32) * ((self.white - self.black) / 255)

    def read(self, path: str | Path) -> np.ndarray:
        """The images in a file as float32 of (count, *shape), in the training data's units.

        An image file gives one. A `.npy` file holds one image or a batch, with channels last or with none, and is
        taken to be in those units already.
        """
        path = Path(path)
        if path.suffix.lower() != ".npy":
            return self.from_pixels(read_image(path, self.shape)[None])
        try:
            return self._as_batch(np.lib.format.open_memmap(path, mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise UnreadableError(f"{path}: cannot read the array: {error}") from error

    def _as_batch(self, array: np.ndarray) -> np.ndarray:
        has_channels = array.ndim == 4 or (array.ndim == 3 and array.shape[-1] in (1, 3, self.shape[2]))
        if array.dtype.kind not in "buif" or not 2 <= array.ndim <= 4 or not array.size:
            raise ValueError(f"it must hold numbers of ([count,] height, width[, channels]), got {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError("it holds NaN or infinity")
        images = array if has_channels else array[..., None]
        return conform(images.reshape(-1, *images.shape[-3:]), self.shape).astype(np.float32)
