"""firstword serve, with replicas. This process is the fleet's gateway."""

import os
import secrets
import signal
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import typer
import uvloop

from firstword import machine
from firstword.cluster.confinement import NO_LOOK_UPS
from firstword.cluster.journal import Journal
from firstword.cluster.messages import ReplicaStatus
from firstword.cluster.plan import FleetConfig, Size, check_memory
from firstword.cluster.switches import SHORT_HOP
from firstword.errors import FirstwordError
from firstword.serving.server import process
from firstword.serving.server.access import Access
from firstword.serving.server.warm_file import read_warm_file
from firstword.settings import Settings


def serve_fleet(
    settings: Settings,
    *,
    host: str,
    port: int,
    request_log: Path | None,
    max_connections: int,
    api_keys: Sequence[str],
    allowed_hosts: Sequence[str],
    allowed_origins: Sequence[str],
    warm: Sequence[Path],
    share_miss_hints: bool,
    replicas: int | None,
    min_replicas: int | None,
    max_replicas: int | None,
    ray_address: str | None,
) -> None:
    size = Size.of(replicas, min_replicas, max_replicas)
    if ray_address is None:
        _check_machine(settings, size)
    with ExitStack() as opened:
        listener = opened.enter_context(process.bind(host, port))
        loopback = process.is_loopback(listener)
        plan = FleetConfig(
            settings=_with_absolute_paths(settings),
            size=size,
            access=Access.of(api_keys, allowed_hosts, allowed_origins, loopback=loopback),
            warm=[prompt for path in warm for prompt in read_warm_file(path)],
            share_miss_hints=share_miss_hints,
        )
        journal = opened.enter_context(closing(Journal(request_log)))
        _import_ray(local=ray_address is None)

        from firstword.cluster.connection import joined_ray, local_ray

        opened.enter_context(
            joined_ray(ray_address) if ray_address else local_ray(machine.usable_cores())
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leaves no replica behind.
        uvloop.run(_serve(plan, journal, listener, max_connections))


async def _serve(
    plan: FleetConfig, journal: Journal, listener: socket.socket, max_connections: int
) -> None:
    from firstword.cluster.fleet import Fleet
    from firstword.cluster.gateway import Gateway
    from firstword.cluster.launch import launched

    # The same command, run again after it was killed, replaces the replicas that it left.
    name = f"firstword-{socket.gethostname()}-{listener.getsockname()[1]}"
    starting = "Starting the replicas. A first start also fetches and packs the weights."
    async with launched(plan, name, partial(typer.echo, starting)) as replicas:
        fleet = Fleet(replicas, journal)
        announce = partial(_announce, plan, await fleet.census(), process.local_url(listener))
        app = Gateway(plan, fleet, journal).app
        await process.serve_on_this_loop(app, listener, announce, max_connections)


def _check_machine(settings: Settings, size: Size) -> None:
    cores, threads = machine.usable_cores(), settings.threads or 1
    if size.most * threads > cores:
        raise FirstwordError(
            f"Too few cores: {size.most} replicas with --threads {threads} need "
            f"{size.most * threads}, and this machine has {cores}. "
            "Ask for fewer, or join a cluster with --ray-address."
        )
    check_memory(settings, size.most, machine.available_memory_bytes())


def _with_absolute_paths(settings: Settings) -> Settings:
    """The replicas of a cluster that was joined work in another folder."""

    def located(model: str) -> str:
        return str(Path(model).absolute()) if Path(model).exists() else model

    return replace(
        settings,
        model=located(settings.model),
        draft_model=settings.draft_model and located(settings.draft_model),
        cache_dir=settings.cache_dir and settings.cache_dir.absolute(),
    )


def _import_ray(*, local: bool) -> None:
    os.environ |= NO_LOOK_UPS | SHORT_HOP
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # It remarks on every replica that stops.
    if local:  # Whoever can call Ray can run code, and loopback is open to this machine's users.
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        os.environ["RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS"] = "1"
    else:  # Its core would warn of what we say in one line.
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "error")
    try:
        import_module("ray.serve")
    except ImportError:
        raise FirstwordError(
            "Replicas need Ray Serve. Run pip install '.[cluster]' in Firstword's checkout."
        ) from None


def _announce(plan: FleetConfig, censuses: Sequence[ReplicaStatus], url: str) -> None:
    for line in censuses[0].description if censuses else ():
        typer.echo(line)
    least, most = plan.size.least, plan.size.most
    scaling = f", scaling from {least} to {most}" if least < most else ""
    typer.echo(f"Replicas: {len(censuses)}{scaling}.")
    if not plan.access.loopback and not plan.access.key_digests:
        typer.echo("Warning: this fleet listens beyond loopback and has no --api-key.", err=True)
    typer.echo(f"Ready at {url}. Ctrl-C stops it.")
