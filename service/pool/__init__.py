"""Where forwards run: threads, child processes or Ray."""

from model_store.cache import Cache
from model_store.runtime import cpu_cores, resolve_devices
from service.config import MB, Settings
from service.pool.base import Forward, Pool, WorkerLost
from service.pool.threads import ThreadPool

__all__ = ["Forward", "Pool", "WorkerLost", "make_cache", "make_pool"]

WORKERS_PER_GPU = 2
"""One copies while the other computes."""


def make_pool(settings: Settings) -> Pool:
    devices = resolve_devices(settings.device)
    # Two even on one core, so that a long forward does not hold up every other model.
    workers = settings.workers or (max(2, cpu_cores()) if devices == ["cpu"] else WORKERS_PER_GPU * len(devices))
    return ThreadPool(workers, devices)


def make_cache(settings: Settings) -> Cache:
    """A cache whose programs the pool of these settings can run."""
    return Cache(settings.cache_dir, max_bytes=int(settings.max_cache_mb * MB), portable=settings.ray is not None)
