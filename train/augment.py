"""Random crops and flips, on the device."""

import jax
import jax.numpy as jnp


def augment(key: jax.Array, images: jax.Array, crop_padding: int, flip: bool) -> jax.Array:
    """Move each image of a batch by up to `crop_padding` pixels, filling with 0, and flip half of them."""
    crop_key, flip_key = jax.random.split(key)
    count, *shape = images.shape
    if crop_padding:
        padded = jnp.pad(images, ((0, 0), (crop_padding,) * 2, (crop_padding,) * 2, (0, 0)))
        corners = jax.random.randint(crop_key, (count, 2), 0, 2 * crop_padding + 1)
        images = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, (*corner, 0), shape))(padded, corners)
    if flip:
        images = jnp.where(jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1)), images[:, :, ::-1], images)
    return images
