"""Forwards on Ray Serve. Ray reads its settings as it is imported, so only `make_ray_pool` imports the rest."""

import importlib.util
import os
from typing import TYPE_CHECKING

from model_store.errors import DeviceError
from service.pool.base import Pool

if TYPE_CHECKING:
    from service.config import Settings

LOCAL = "local"

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none:",  # Ray can report that reports are off. This is no address.
}
_DEFAULTS = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Else a stray call after the shutdown starts Ray again.
    "RAY_worker_niceness": "0",  # By default, replicas yield to all else on their machine.
    # Started by `uv run`, Ray would upload the working folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # How long a forward waits for a replica that holds its model, before another opens it.
    "RAY_SERVE_MULTIPLEXED_MODEL_ID_MATCHING_TIMEOUT_S": "0.02",
    "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "1",
}


def make_ray_pool(settings: "Settings") -> Pool:
    if importlib.util.find_spec("ray") is None:
        raise DeviceError("--ray needs Ray Serve; install emeritus[ray]")
    os.environ.update(_DEFAULTS | dict(os.environ) | _QUIET)
    if settings.ray == LOCAL:
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Whoever can reach a Ray cluster can run code on it, other users of this machine included.
        os.environ.setdefault("RAY_AUTH_MODE", "token")

    from service.pool.ray.pool import RayPool

    return RayPool(settings)
