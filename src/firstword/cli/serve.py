"""firstword serve"""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import typer

from firstword.cli.advising import parsed
from firstword.cli.model_options import (
    BackendOption,
    DeviceOption,
    DraftModelOption,
    MaxContextOption,
    PrecisionOption,
    SpeculateOption,
    ThreadsOption,
)
from firstword.config_file import read_config, settings_from
from firstword.errors import FirstwordError
from firstword.serving.server import limits
from firstword.settings import DEFAULT_MODEL, PolicyName, Settings
from firstword.units import parse_duration_s

_ACCESS, _CACHE, _FLEET, _LATENCY, _SERVER = "Access", "Cache", "Fleet", "Latency", "Server"
_TUNING = "Tuning"


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def _take_defaults(context: typer.Context, path: Path | None) -> Path | None:
    if path:
        context.default_map = {name.replace("-", "_"): v for name, v in read_config(path).items()}
    return path


def serve(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A name on the hub, a folder or a .gguf file.")
    ] = DEFAULT_MODEL,
    config: Annotated[
        Path | None,
        _option(
            _SERVER,
            "A TOML file of these options. Flags outrank it.",
            callback=_take_defaults,
            is_eager=True,
        ),
    ] = None,
    host: Annotated[str, _option(_SERVER, "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option(_SERVER, "0 takes any free one.", min=0, max=65535)] = 8000,
    request_log: Annotated[
        Path | None, _option(_SERVER, "Append a record of each request, without its text.")
    ] = None,
    max_connections: Annotated[
        int, _option(_SERVER, "Answer 429 past this many.", min=1)
    ] = limits.CONNECTIONS,
    api_key: Annotated[
        list[str] | None,
        _option(
            _ACCESS,
            "Ask callers for this key. Each one given has a cache of its own.",
            metavar="KEY",
            envvar="FIRSTWORD_API_KEY",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        _option(_ACCESS, "Answer to this name too, as behind a proxy.", metavar="NAME"),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        _option(_ACCESS, "Let web pages of this origin ask (CORS).", metavar="ORIGIN"),
    ] = None,
    backend: BackendOption = Settings.backend,
    device: DeviceOption = None,
    precision: PrecisionOption = None,
    threads: ThreadsOption = None,
    max_context: MaxContextOption = None,
    speculate: SpeculateOption = Settings.speculate,
    draft_model: DraftModelOption = None,
    ttft: Annotated[
        str, _option(_LATENCY, "Target for the time to first token.", metavar="DURATION")
    ] = "800ms",
    tpot: Annotated[
        str, _option(_LATENCY, "Target for the time per later token.", metavar="DURATION")
    ] = "100ms",
    max_wait: Annotated[
        str, _option(_LATENCY, "Answer 429 past this predicted wait.", metavar="DURATION")
    ] = "60s",
    policy: Annotated[PolicyName, _option(_LATENCY, "Who goes first.")] = Settings.policy,
    max_num_seqs: Annotated[
        int, _option(_LATENCY, "Requests in one step.", min=1)
    ] = Settings.max_num_seqs,
    max_num_batched_tokens: Annotated[
        int | None,
        _option(
            _LATENCY, "Tokens in one step.", min=1, max=65536, show_default="512, or 4096 on CUDA"
        ),
    ] = None,
    autotune: Annotated[
        bool,
        typer.Option(
            "--autotune", help="Keep scheduling tuned to live traffic.", rich_help_panel=_TUNING
        ),
    ] = False,
    autotune_slice: Annotated[
        str, _option(_TUNING, "A trial's turn for each side.", metavar="DURATION")
    ] = "1m",
    autotune_log: Annotated[
        Path, _option(_TUNING, "Append each decision, with its evidence.")
    ] = Path("autotune.jsonl"),
    step: Annotated[
        str | None,
        _option(
            _TUNING, "How long a step reads.", metavar="DURATION", show_default="40ms or 40 tokens"
        ),
    ] = None,
    streaming_share: Annotated[
        float, _option(_TUNING, "How much of a step streams may fill.")
    ] = Settings.streaming_share,
    short_first: Annotated[
        float, _option(_TUNING, "How far short prompts overtake long ones.")
    ] = Settings.short_first,
    protected_share: Annotated[
        float, _option(_TUNING, "Of the cache, for prefixes that were reused.")
    ] = Settings.protected_share,
    tile_tokens: Annotated[
        int | None, _option(_TUNING, "Tokens that a kernel takes at once.", min=1)
    ] = None,
    cache_memory: Annotated[
        str | None,
        _option(_CACHE, "For keys and values.", metavar="SIZE", show_default="4GB, if it is free"),
    ] = None,
    cache_dir: Annotated[
        Path | None, _option(_CACHE, "Keep prefixes here, past eviction and restarts.")
    ] = None,
    cache_dir_size: Annotated[str, _option(_CACHE, "The most it holds.", metavar="SIZE")] = "8GB",
    warm: Annotated[
        list[Path] | None, _option(_CACHE, "Read and pin the system prompts in this file.")
    ] = None,
    share_miss_hints: Annotated[
        bool,
        typer.Option(
            "--share-miss-hints",
            help="Beyond loopback, explain a cache miss by other callers' prompts too.",
            rich_help_panel=_CACHE,
        ),
    ] = False,
    replicas: Annotated[int | None, _option(_FLEET, "Run this many on Ray Serve.", min=1)] = None,
    min_replicas: Annotated[int | None, _option(_FLEET, "Scale down to this.", min=1)] = None,
    max_replicas: Annotated[int | None, _option(_FLEET, "Scale up to this.", min=1)] = None,
    ray_address: Annotated[
        str | None, _option(_FLEET, "Join this cluster, and start none.", metavar="ADDRESS")
    ] = None,
) -> None:
    """Serve a model over HTTP."""
    settings = settings_from({name.replace("_", "-"): v for name, v in context.params.items()})
    if (slice_s := parsed("--autotune-slice", parse_duration_s, autotune_slice)) < 0.1:
        raise FirstwordError("--autotune-slice must be 100ms or more.")
    if replicas or min_replicas or max_replicas or ray_address:
        if autotune:
            raise FirstwordError("--autotune tunes one server, and cannot be used with replicas.")

        from firstword.cli.fleet import serve_fleet

        serve_fleet(
            settings,
            host=host,
            port=port,
            request_log=request_log,
            max_connections=max_connections,
            api_keys=api_key or (),
            allowed_hosts=allow_host or (),
            allowed_origins=allow_origin or (),
            warm=warm or (),
            share_miss_hints=share_miss_hints,
            replicas=replicas,
            min_replicas=min_replicas,
            max_replicas=max_replicas,
            ray_address=ray_address,
        )
        return

    from firstword.cli.banner import announce
    from firstword.cli.loading import load_with_progress
    from firstword.serving.server import process
    from firstword.serving.server.access import Access
    from firstword.serving.server.app import create_app
    from firstword.serving.server.live import Live
    from firstword.serving.server.metrics import Metrics
    from firstword.serving.server.request_log import RequestLog
    from firstword.serving.server.service import Service
    from firstword.serving.server.warm_file import read_warm_file
    from firstword.tools.web.routes import page_routes

    with ExitStack() as opened:
        listener = opened.enter_context(process.bind(host, port))
        access = Access.of(
            api_key or (),
            allow_host or (),
            allow_origin or (),
            loopback=process.is_loopback(listener),
        )
        prompts = [prompt for path in warm or () for prompt in read_warm_file(path)]
        log = RequestLog(request_log) if request_log else None
        if log:
            opened.callback(log.close)
        runtime = load_with_progress(settings)
        opened.callback(runtime.close)
        for prompt in prompts:
            typer.echo(f"Pinned a prompt of {runtime.pin(prompt)} tokens.")
        service = Service(
            runtime,
            Metrics(model, runtime.loop.scheduler),
            log,
            hint_across_callers=share_miss_hints or access.private,
        )
        if autotune:
            from firstword.tools.tuning.live.autotuner import Autotuner

            tuner = Autotuner(runtime, settings, slice_s, autotune_log)
            service.tuner = opened.enter_context(closing(tuner))
        url = process.local_url(listener)
        app = create_app(service, access, page_routes(Live(runtime, service.recent, service.tuner)))
        process.serve(app, listener, lambda: announce(runtime, access, url), max_connections)
