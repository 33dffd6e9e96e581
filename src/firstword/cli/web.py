"""`firstword web`"""

from typing import Annotated

import typer


def web(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to a proxy's name too.")
    ] = None,
) -> None:
    """Serve the pages that need no model: why the first token is slow, and pace."""
    from starlette.applications import Starlette

    from firstword.serving.server import process
    from firstword.serving.server.access import Access
    from firstword.tools.web.routes import page_routes

    with process.bind(host, port) as listener:
        access = Access.of((), allow_host or (), (), loopback=process.is_loopback(listener))
        ready = f"Ready at {process.local_url(listener)}. Ctrl-C stops it."
        process.serve(
            access.guard(Starlette(routes=page_routes())), listener, lambda: typer.echo(ready)
        )
