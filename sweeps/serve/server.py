"""The `serve` command: the page on one address, with nothing sent anywhere else."""

import os
import socket
import ssl
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
import uvicorn

from cbmcore.config.errors import UserError
from cbmcore.exporting.predictor import Predictor
from sweeps.engine.display import say
from sweeps.serve.app import build_app
from sweeps.serve.guard import is_loopback
from sweeps.serve.labelling import LabellingOptions, open_labelling

PASSWORD_VARIABLE = "CBMSWEEP_PASSWORD"


@dataclass(frozen=True)
class Address:
    """Where the server listens, and the files with which it encrypts."""

    host: str
    port: int
    certificate: Path | None = None
    key: Path | None = None


def serve(folder: Path, address: Address, options: LabellingOptions | None, is_blind: bool) -> None:
    password = os.environ.get(PASSWORD_VARIABLE, "")
    _check_address(address, password)
    with ExitStack() as stack:
        listener = stack.enter_context(_listening(address))
        model = Predictor(folder)
        if model.no_corrections:
            raise UserError(
                f"This model takes no corrections: {model.no_corrections}. Use `cbmsweep predict --explain`."
            )
        labelling = None
        if options:
            labelling = stack.enter_context(open_labelling(model, options))
            _leave_room_for_requests()
        config = uvicorn.Config(
            build_app(model, labelling, is_blind, is_loopback(address.host), password),
            log_level="error",
            timeout_graceful_shutdown=1,
            proxy_headers=False,
            ws="none",
            ssl_certfile=address.certificate,
            ssl_keyfile=address.key,
        )
        scheme = "https" if address.certificate else "http"
        host = f"[{address.host}]" if ":" in address.host else address.host
        say(f"The page is at {scheme}://{host}:{listener.getsockname()[1]}. Ctrl-C stops it.")
        if options:
            labels = options.labels
            say(f"Answers are saved to {labels}. To train on them: cbmsweep run custom --data {labels}")
        uvicorn.Server(config).run([listener])


def _check_address(address: Address, password: str) -> None:
    if bool(address.certificate) != bool(address.key):
        raise UserError("Give both --certificate and --key.")
    if not is_loopback(address.host) and not (password and address.certificate):
        raise UserError(
            f"Others could reach --host {address.host}, so it needs a password in the variable {PASSWORD_VARIABLE}, "
            f"and --certificate and --key. Or leave --host out, and use SSH: ssh -L {address.port}:127.0.0.1:"
            f"{address.port} SERVER"
        )
    if address.certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(address.certificate, address.key)
        except OSError as error:
            raise UserError(f"--certificate and --key must be a matching pair of PEM files: {error}") from None


def _listening(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise UserError(
            f"Can't listen on {address.host}, port {address.port}: {error.strerror}. Choose another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each reply waits 40 ms for an acknowledgement.
    return listener


def _leave_room_for_requests() -> None:
    """Keep the scoring in the background from taking every core, or from holding Python's lock for long."""
    torch.set_num_threads(max(torch.get_num_threads() - 1, 1))
    sys.setswitchinterval(0.0002)
