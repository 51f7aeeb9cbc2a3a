"""The `serve` command: the correction page on one address, with nothing sent anywhere else."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cbmcore.config.errors import UserError
from cbmcore.exporting.predictor import Predictor
from sweeps.engine.display import say
from sweeps.serve.pile import LabellingQueue, load_queue

PASSWORD_VARIABLE = "CBMSWEEP_PASSWORD"
_ONLY_OURS = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'"


@dataclass(frozen=True)
class Serving:
    """The flags of `serve`."""

    data: Path | None
    labels: Path
    host: str
    port: int
    column: str | None
    encoding: str
    overwrite: bool


def serve(folder: Path, flags: Serving) -> None:
    if not find_spec("gradio"):
        raise UserError("The page needs an extra. In cbmsweep's folder, run: pip install '.[serve]'")
    password = os.environ.get(PASSWORD_VARIABLE, "")
    if not password and not _is_loopback(flags.host):
        raise UserError(f"Others could reach --host {flags.host}. Set a password in the variable {PASSWORD_VARIABLE}.")
    with ExitStack() as stack:
        listener = stack.enter_context(_listening(flags.host, flags.port))
        model = Predictor(folder)
        pile = None
        if model.no_corrections:
            raise UserError(
                f"This model takes no corrections: {model.no_corrections}. Use `cbmsweep predict --explain`."
            )
        if flags.data:
            pile = load_queue(model, flags.data, flags.labels, flags.overwrite, flags.column, flags.encoding)
            stack.callback(pile.answers.close)
        # Gradio reads these when it is imported. Uploads go to a private folder, which is deleted at the end.
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_DISABLE_TELEMETRY="1")
        os.environ["GRADIO_TEMP_DIR"] = stack.enter_context(TemporaryDirectory(prefix="cbmsweep-"))
        import uvicorn

        server = uvicorn.Server(
            uvicorn.Config(_app(model, pile, flags.host, password), log_level="error", timeout_graceful_shutdown=1)
        )
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        say(f"The page is at http://{host}:{listener.getsockname()[1]}. Ctrl-C stops it.")
        if pile:
            say(f"Answers are saved to {flags.labels}. To train on them: cbmsweep run custom --data {flags.labels}")
        server.run([listener])


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Can't listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None


def _app(model: Predictor, pile: LabellingQueue | None, host: str, password: str) -> Any:
    import gradio
    from fastapi import FastAPI, Request, Response

    from sweeps.serve.page import MOST_MEGABYTES, asset, build_page

    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def confine(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        """A site elsewhere can point a name of its own at loopback. Such a request has that name as its host."""
        if not password and not _is_loopback(request.url.hostname or ""):
            return Response("This page answers only to a loopback address.", 403)
        response = await call_next(request)
        response.headers["Content-Security-Policy"] = _ONLY_OURS
        return response

    return gradio.mount_gradio_app(
        app,
        build_page(model, pile),
        "",
        server_name=host,
        auth=(lambda name, given: secrets.compare_digest(given.encode(), password.encode())) if password else None,
        auth_message="Any name will do.",
        footer_links=[],
        run_history=False,
        allowed_paths=[],
        show_error=False,
        max_file_size=f"{MOST_MEGABYTES}mb",
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        theme=gradio.themes.Base(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css=asset("case.css"),
    )
