"""The check that a step fits its device, before anything is allocated."""

from memconv.memory._tables import format_bytes

from .config import Config
from .errors import UserError
from .planning import largest_batch


def per_device(config: Config, devices: int) -> Config:
    """The config whose step, on one device, is what each of `devices` runs."""
    return config.replace(train={"batch_size": config.train.batch_size // devices})


def does_not_fit(config: Config, devices: int, needed: int | None, limit: int) -> UserError:
    """The error for a step that needs more than `limit` bytes on each device, naming a batch that does not."""
    size = config.train.batch_size
    problem = (
        f"a step at train.batch_size = {size} does not fit: it needs {format_bytes(needed) if needed else 'more'} "
        f"on each device, which has {format_bytes(max(limit, 0))} for it"
    )
    # A tenth is left for the allocator's gaps and for the sums that pass between devices.
    batch = devices * largest_batch(per_device(config, devices), int(0.9 * limit), exact=False)
    if not batch:
        return UserError(f"{problem}. No batch fits: lower model.width, data.size or data.resident_mb")
    others = "train.accumulate" if config.train.memory_budget else "train.memory_budget or train.accumulate"
    return UserError(f"{problem}. train.batch_size={batch} fits; {others} may keep the batch")
