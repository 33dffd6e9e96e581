"""Starts a Ray on loopback, or joins one that runs, and lists its nodes."""

import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray

from firstword.cluster.confinement import NO_TPUS, without_dashboard
from firstword.errors import FirstwordError

_CONNECT_S = 5
_JOIN_S = 20
_OBJECT_STORE_BYTES = 128 * 2**20  # No request passes through it, and Ray would take gigabytes.
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def local_ray(cores: int) -> Iterator[None]:
    try:
        with without_dashboard():
            ray.init(
                "local",
                num_cpus=cores,
                resources=NO_TPUS,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                **_QUIET,
            )
        yield
    finally:
        ray.shutdown()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    joining: Future[object] = Future()

    def join() -> None:
        try:
            joining.set_result(ray.init(address, **_QUIET))
        except Exception as error:
            joining.set_exception(error)

    threading.Thread(target=join, daemon=True).start()  # Ray itself would try for minutes.
    try:
        joining.result(_JOIN_S)
    except TimeoutError:
        raise FirstwordError(
            f"Cannot join a Ray cluster at {address} in {_JOIN_S} s. Give the address that "
            "`ray start --head` printed, and run this on one of the cluster's nodes."
        ) from None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise FirstwordError(f"Cannot join a Ray cluster at {address}: {cause}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    try:
        place = urlsplit(f"//{address}")
        if "/" in address or not (place.hostname and place.port):
            raise ValueError
        socket.create_connection((place.hostname, place.port), _CONNECT_S).close()
    except ValueError:
        raise FirstwordError(
            f"--ray-address: {address!r} is not like 10.0.0.1:6379, or auto. "
            "Ray Client (ray://) cannot carry streams."
        ) from None
    except OSError as error:
        raise FirstwordError(
            f"Cannot reach a Ray cluster at {address}: {error.strerror or error}."
        ) from None


def cpus_by_node() -> dict[str, int]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]}
