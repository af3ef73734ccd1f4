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

from model_store.errors import DeviceError
from model_store.runtime import cpu_cores
from service.pool.ray import LOCAL


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Enter this on the main thread: a local cluster's processes die with the thread that started them."""
    with contextlib.ExitStack() as stack:
        options = {}
        if address == LOCAL:
            stack.enter_context(_private_home())
            options = {"include_dashboard": False, "num_cpus": cpu_cores()}
        terminate = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (OSError, RuntimeError, ValueError) as error:
            raise DeviceError(
                f"cannot use the Ray cluster {address!r}: {error} "
                "The server must run on one of its nodes; `ray start --address ADDRESS --num-cpus 0` makes this one."
            ) from None
        finally:
            signal.signal(signal.SIGTERM, terminate)  # Ray's handler would exit without draining.
        stack.callback(ray.shutdown)
        yield


@contextlib.contextmanager
def _private_home() -> Iterator[None]:
    """Unless it finds this file in the home folder, Ray's head asks cloud metadata services where it runs."""
    before = os.environ.get("HOME")
    with tempfile.TemporaryDirectory(prefix="emeritus-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(HOME=home, PYTHONUSERBASE=site.getuserbase())
        try:
            yield
        finally:
            del os.environ["HOME"]
            os.environ.update({} if before is None else {"HOME": before})
