"""Starting and stopping the service."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
from platformdirs import user_state_path

from kernelwright.cluster.devices import open_devices
from kernelwright.core.errors import UsageError
from kernelwright.service.app import build_app
from kernelwright.service.backends import Embedded, OnRay
from kernelwright.service.dispatcher import Dispatcher
from kernelwright.service.guard import is_loopback
from kernelwright.service.jobs import Jobs
from kernelwright.service.metrics import Metrics
from kernelwright.service.sandboxed_evaluation import Access
from kernelwright.toolchain import sandbox, workers

TOKEN_VARIABLE = "KERNELWRIGHT_TOKEN"
SHORTEST_TOKEN = 16
USUAL_QUEUE = 1024
KEEP_ALIVE_S = 75
"""Longer than clients keep an idle connection, so that none sends a request into one that is being closed."""


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    token: str | None = field(repr=False)
    state: Path | None
    queue: int | None
    ray: str | None
    device: str | None
    jobs: int | None
    memory_limit_gb: float | None
    allow_read: tuple[str, ...] = ()
    allow_unconfined: bool = False


def serve(settings: Settings, announce: Callable[[str], None], note: Callable[[str], None]) -> None:
    """Returns after Ctrl-C or SIGTERM. `announce` gets the URL once requests can be sent."""
    _check_token(settings)
    if settings.ray is None:
        sandbox.require_isolation(settings.allow_unconfined)
    with _listen(settings.host, settings.port) as listener:
        host, port = listener.getsockname()[:2]
        with closing(Jobs(settings.state or _usual_state(port))) as jobs:
            devices = open_devices(settings.ray, settings.device, settings.jobs)
            backend = Embedded(devices) if settings.ray is None else OnRay(devices.kind, settings.jobs)
            limit = settings.queue or max(USUAL_QUEUE, 2 * len(devices.names) * devices.jobs)
            if settings.ray is None:
                workers.preload("kernelwright.service.sandboxed_evaluation")
                if sandbox.isolation() is None:
                    note("Warning: Landlock is not available here, so submitted code can read and write your files.")
            else:
                devices.evaluator.on_cpu(sandbox.require_isolation, settings.allow_unconfined)
            metrics = Metrics()
            access = Access([str(jobs.folder)], settings.allow_read, settings.allow_unconfined)
            dispatcher = Dispatcher(jobs, backend, access, limit, metrics.note)
            memory_limit_gb = settings.memory_limit_gb or sandbox.default_memory_limit() / 2**30
            app = build_app(dispatcher, metrics, settings.token, memory_limit_gb)
            config = uvicorn.Config(
                app, log_level="warning", ws="none", timeout_keep_alive=KEEP_ALIVE_S, timeout_graceful_shutdown=5
            )
            try:
                with suppress(KeyboardInterrupt):  # uvicorn passes the signal on once it has stopped
                    if resumed := dispatcher.resume():
                        note(f"Taking up {resumed} unfinished jobs from {jobs.folder}")
                    announce(f"http://{f'[{host}]' if ':' in host else host}:{port}")
                    _Server(config, dispatcher).run([listener])
            finally:
                dispatcher.stop()
                dispatcher.join()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, dispatcher: Dispatcher) -> None:
        super().__init__(config)
        self._dispatcher = dispatcher

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._dispatcher.stop()  # first, since uvicorn waits for the requests that wait for it
        await super().shutdown(sockets)


def _check_token(settings: Settings) -> None:
    making = "python -c 'import secrets; print(secrets.token_urlsafe())'"
    remedy = f"Set {TOKEN_VARIABLE} to a secret, such as what `{making}` prints."
    if settings.token is None:
        if not is_loopback(settings.host):
            raise UsageError(f"Listening on {settings.host!r} needs a token: whoever reaches it can run code", remedy)
    elif len(settings.token) < SHORTEST_TOKEN or not all("!" <= letter <= "~" for letter in settings.token):
        raise UsageError(f"A token needs {SHORTEST_TOKEN} or more ASCII characters, and no spaces", remedy)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        cause = f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}"
        raise UsageError(cause, "Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _usual_state(port: int) -> Path:
    return user_state_path("kernelwright") / f"serve-{port}"
