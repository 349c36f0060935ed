"""Verdicts from `kernelwright serve`. The task is looked at there too, so none of its code runs here."""

import http.client
import json
import os
import time
import uuid
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import SplitResult, urlsplit

from pydantic import ValidationError

from kernelwright import tasks
from kernelwright.api.options import policy_from
from kernelwright.core.errors import JudgeError, TaskError, UsageError
from kernelwright.core.record import Record
from kernelwright.core.task import Task
from kernelwright.core.verdict import Verdict
from kernelwright.search.llm.facts import Facts
from kernelwright.service.submission import Finding

CONNECT_S = 10.0
REPLY_S = 900.0
"""After this the request is sent again, which joins the same job."""
OUTAGE_S = 300.0
"""How long a server that has answered before may be away, as for a restart."""
PAUSE_S = 1.0

Answer = TypeVar("Answer", bound=Record)


class RemoteJudge:
    usual_jobs = 32

    def __init__(self, url: str, token: str | None, device: str | None, options: dict[str, Any]) -> None:
        """`device` is a kind that the server has, and None is its own."""
        self._address, self._device = _parsed(url), device
        self.policy = policy_from(None, "cpu", options)
        if self.policy.allow_read or self.policy.allow_unconfined:
            raise UsageError("Only a server's operator can widen its confinement", "Pass that to `kernelwright serve`.")
        self._headers = {"Content-Type": "application/json"}
        if token := (token or os.environ.get("KERNELWRIGHT_TOKEN", "")).strip():
            if not (token.isascii() and token.isprintable()):
                raise UsageError("The token holds characters that HTTP cannot carry", "Give the server's own token.")
            self._headers["Authorization"] = f"Bearer {token}"
        self._has_answered = False

    def facts(self, task: Task) -> Facts:
        finding = self._ask("/internal/facts", task, "", Finding)
        if finding.facts is None:
            error = TaskError if finding.verdict.verdict == "unusable_task" else JudgeError
            raise error(f"The server cannot run {task.name}. {finding.verdict.reason}")
        return finding.facts.with_(reference="\n\n".join([*task.siblings.values(), task.source]))

    def verdict(self, task: Task, source: str) -> Verdict:
        return self._ask("/verdict", task, source, Verdict)

    def _ask(self, route: str, task: Task, candidate: str, form: type[Answer]) -> Answer:
        request = {
            "id": uuid.uuid4().hex,  # kept through every retry, so that the job is done once
            "task": tasks.standalone_source(task),
            "candidate": candidate,
            "device": self._device,
            "options": self.policy.model_dump(mode="json", exclude={"device"}, exclude_defaults=True),
        }
        status, content = self._delivered(route, json.dumps(request).encode())
        if status == HTTPStatus.OK:
            with suppress(ValidationError):
                return form.model_validate_json(content)
        cause = f"The server at {self._address.netloc} answered {status}{_detail(content)}"
        if status == HTTPStatus.UNAUTHORIZED:
            raise UsageError(cause, "Give its token with token=, or in KERNELWRIGHT_TOKEN.")
        if status in (HTTPStatus.FORBIDDEN, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY):
            raise UsageError(cause)
        raise JudgeError(cause, "Check that it is `kernelwright serve`, of the same release as this.")

    def _delivered(self, route: str, body: bytes) -> tuple[int, bytes]:
        """Waits for as long as the queue is full, and through an outage."""
        away_s = 0.0
        while True:
            try:
                status, content = self._post(route, body)
                self._has_answered, trouble = True, f"it answered {status}{_detail(content)}"
            except (OSError, http.client.HTTPException) as error:
                status, trouble = HTTPStatus.SERVICE_UNAVAILABLE, str(error) or type(error).__name__
            if status == HTTPStatus.TOO_MANY_REQUESTS:
                away_s = 0.0
            elif status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT):
                away_s += PAUSE_S
                if away_s > OUTAGE_S or not self._has_answered:
                    cause = f"Cannot reach the server at {self._address.netloc}: {trouble}"
                    raise JudgeError(cause, "Start `kernelwright serve` there, or correct the url.")
            else:
                return status, content
            time.sleep(PAUSE_S)

    def _post(self, route: str, body: bytes) -> tuple[int, bytes]:
        address = self._address
        kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        with closing(kind(address.netloc, timeout=CONNECT_S)) as connection:
            connection.connect()
            connection.sock.settimeout(REPLY_S)
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before all has been sent
                connection.request("POST", address.path.rstrip("/") + route, body, self._headers)
            response = connection.getresponse()
            return response.status, response.read()


def _parsed(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        plain = parts.hostname and parts.port != 0 and "@" not in parts.netloc and " " not in url.strip()
        if parts.scheme in ("http", "https") and plain:
            return parts
    raise UsageError("The server's address is not an HTTP URL", "Give one such as http://127.0.0.1:10907.")


def _detail(content: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return f": {json.loads(content)['detail']}"[:400]
    return ""
