"""Joins a Ray cluster, or starts one that contacts nothing and listens only on loopback."""

import contextlib
import logging
import os
import signal
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ray
from ray.exceptions import RayError

from model_store.errors import DeviceError
from model_store.runtime import cpu_cores
from service.pool.ray import LOCAL


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Enter this on the main thread: a local cluster's processes die with the thread that started them."""
    with tempfile.TemporaryDirectory(prefix="emeritus-ray-") if address == LOCAL else contextlib.nullcontext() as home:
        terminate = signal.getsignal(signal.SIGTERM)
        try:
            _start_local(Path(home)) if home else _join(address)
        finally:
            signal.signal(signal.SIGTERM, terminate)  # Ray's handler would exit without draining.
        # Called after the shutdown, Serve would otherwise start a new cluster with Ray's defaults.
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
        try:
            yield
        finally:
            ray.shutdown()


def _join(address: str) -> None:
    cure = "the server must run on one of its nodes; `ray start --address HOST:PORT --num-cpus 0` makes this one"
    if "://" in address:
        raise DeviceError(f"--ray takes the head's HOST:PORT, not a Ray Client URL: {cure}")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RayError, RuntimeError, ValueError) as error:
        raise DeviceError(f"cannot use the Ray cluster {address!r} ({error}); {cure}") from None


def _start_local(home: Path) -> None:
    # Unless it finds this file in its home folder, Ray's head asks cloud metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    own_home = Path.home()
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        ray.init(LOCAL, num_cpus=cpu_cores(), include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    finally:
        os.environ["HOME"] = str(own_home)
