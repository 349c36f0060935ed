"""One request to an OpenAI-compatible server or to Anthropic's, with every failure put in the same terms."""

import importlib
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from kernelwright.core.errors import UsageError
from kernelwright.llm.usage import Tokens

FailureKind = Literal["busy", "timeout", "unreachable", "context", "reply limit", "refused", "declined"]
_CONTEXT = re.compile(r"context[ _-]?(length|window|size|limit)|prompt is too long|too many tokens|max_model_len", re.I)
_REPLY_LIMIT = re.compile(r"max_(completion_|new_|output_)?tokens", re.I)
_TOO_LARGE = re.compile(r"request too large", re.I)
"""A 429 for one request that is over the limit for a whole minute. No wait helps."""
_TOO_SMALL = re.compile(r"must be (greater|at least [1-9]\d)|below minimum", re.I)
_INVALID = re.compile(r"invalid_(request|prompt)|context_length_exceeded|_policy", re.I)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance", re.I)
_PROVIDERS_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_PLAIN_HEADERS = {
    "host",
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "user-agent",
    "anthropic-version",
}
SHORTEST_SECRET = 8
"""Shorter keys are placeholders such as "none", and hiding those would garble the code."""


class RequestFailed(Exception):
    def __init__(self, kind: FailureKind, message: str, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.kind, self.retry_after_s = kind, retry_after_s


class StreamError(Exception):
    """An error that the server sent within a reply, with its body."""


@dataclass(frozen=True)
class Request:
    system: str
    parts: tuple[str, ...]
    """The prompt, cut where a prefix ends that is worth caching."""
    max_tokens: int
    timeout_s: float
    """For the whole reply."""
    started: float


@dataclass
class Answer:
    """It grows as the reply arrives."""

    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    cut_off: bool = False
    tokens: Tokens | None = None
    is_whole: bool = False


class Endpoint(ABC):
    provider: str
    """The name of the SDK, and the start of its environment variables."""
    host: str
    optional: tuple[str, ...]
    """Fields that a request can do without, once the server has refused them by name."""

    def __init__(self, model: str, url: str | None, options: Mapping[str, Any], key_variable: str | None) -> None:
        """The provider's key goes only to the provider. Another server gets the one in `key_variable`, if any."""
        self.model, self.options = model, dict(options)
        self.url = url or os.environ.get(f"{self.provider.upper()}_BASE_URL") or None
        self._secrets = [*_secrets_in(self.url), *(os.environ.get(name, "").strip() for name in _PROVIDERS_KEYS)]
        self._address = urlsplit(self.url or f"https://{self.host}")
        self.server = self._address.hostname or ""
        is_provider = not url and self._address.scheme == "https" and f".{self.server}".endswith(f".{self.host}")
        self.is_provider = is_provider
        self.unsupported: frozenset[str] = frozenset()
        self.key_variable = key_variable or (f"{self.provider.upper()}_API_KEY" if is_provider else "")
        self._key = key = os.environ.get(self.key_variable, "").strip()
        self._secrets.append(key)
        if key_variable is not None and not key:  # not quoted, since it may be the key itself
            raise UsageError("--llm-key-env names no variable that is set", "Give the name of one that holds the key.")
        if is_provider and not key:
            remedy = f"Set {self.key_variable}, or give a local server's address with --llm-url."
            raise UsageError(f"There is no API key for {model}", remedy)
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{self.key_variable} holds characters that no key has", "Set it again.")
        try:
            self._sdk = importlib.import_module(self.provider)
            self._transport = importlib.import_module("httpx2")  # its errors get out of Anthropic's streams
            importlib.import_module("genai_prices")
        except ImportError as error:
            raise UsageError(
                f"--llm needs the {error.name or self.provider} package", "Install the `llm` extra."
            ) from None
        hooks = {"request": [] if is_provider else [self._keep_own_headers]}
        self._http = self._sdk.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks)
        self._client = self._connect(key or "none")

    def _keep_own_headers(self, request: Any) -> None:
        """The SDKs add an organisation, a project and custom headers from the provider's environment variables."""
        for name, value in list(request.headers.items()):
            is_from_url = name == "authorization" and "@" in self._address.netloc
            if name not in _PLAIN_HEADERS and value != self._key and not is_from_url:
                del request.headers[name]
        request.headers.setdefault("authorization", f"Bearer {self._key or 'none'}")

    @abstractmethod
    def _connect(self, key: str) -> Any: ...

    @abstractmethod
    def _request(self, request: Request, answer: Answer) -> None: ...

    @property
    def thinking_tokens(self) -> int:
        """What the options set aside for reasoning, out of the reply's limit."""
        return 0

    def ask(self, request: Request, answer: Answer) -> None:
        """Fills in `answer`, or raises RequestFailed with as much as came. Only the caller knows whether to retry."""
        try:
            self._request_supported(request, answer)
        except self._sdk.APIStatusError as error:
            raise self._classified(error) from None
        except (self._sdk.APIConnectionError, self._transport.HTTPError, TimeoutError) as error:
            if isinstance(error, self._sdk.APITimeoutError | self._transport.TimeoutException | TimeoutError):
                raise RequestFailed("timeout", f"no reply in {request.timeout_s:.3g} s") from None
            what = "the reply broke off" if answer.text or answer.reasoning else "cannot connect"
            raise RequestFailed("unreachable", self.scrubbed(f"{what}: {error.__cause__ or error}")) from None
        except (self._sdk.APIError, StreamError) as error:
            raise self._classified(error) from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise RequestFailed("busy", f"the reply is not a chat message ({type(error).__name__})") from None
        if not answer.is_whole:
            what = "broke off" if answer.text or answer.reasoning else "is not a chat message"
            raise RequestFailed("busy", f"the reply {what}")
        answer.text, answer.reasoning = self.scrubbed(answer.text), self.scrubbed(answer.reasoning)
        answer.refusal = self.scrubbed(answer.refusal)

    def _request_supported(self, request: Request, answer: Answer) -> None:
        sent = [name for name in self.optional if name not in self.unsupported]
        try:
            self._request(request, answer)
        except (self._sdk.BadRequestError, self._sdk.UnprocessableEntityError) as error:
            named = [name for name in sent if re.search(rf"(?i)\b{name}(ing)?\b", str(error))]
            if not named:
                raise
            self.unsupported |= {named[0]}
            self._request_supported(request, answer)

    def _events(self, reply: Any, request: Request) -> Iterator[dict[str, Any]]:
        """Of a stream. A reply that came in one piece is one event."""
        if not isinstance(reply, self._sdk.Stream):
            yield reply.to_dict(warnings=False)
            return
        with reply:
            if "json" in reply.response.headers.get("content-type", ""):  # the server ignores `stream`
                reply.response.read()
                yield reply.response.json()
                return
            for event in reply:
                yield event.to_dict(warnings=False)
                if time.monotonic() > request.started + request.timeout_s:  # the SDK's limit is on each read
                    raise TimeoutError

    def scrubbed(self, text: str) -> str:
        """Text that can be stored: no key, and no lone surrogate."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]") if len(secret) >= SHORTEST_SECRET else text
        return text.encode(errors="replace").decode()

    def _classified(self, error: Any) -> RequestFailed:
        status, text = getattr(error, "status_code", 200), " ".join(self.scrubbed(str(error)).split())[:500]
        if status == 200:  # within a stream
            body = getattr(error, "body", None)
            code = body.get("code") if isinstance(body, dict) else None
            status = code if code in range(400, 600) else 400 if _INVALID.search(f"{text} {body}") else 500
        headers = getattr(getattr(error, "response", None), "headers", {})
        if status < 400:
            return RequestFailed("refused", f"it redirects (status {status}). Give --llm-url the final address")
        if status in (401, 403) and not self.key_variable:
            return RequestFailed("refused", f"it wants a key (status {status}). Name its variable with --llm-key-env")
        if status in (401, 403):  # some servers quote a part of the key, which scrubbing would miss
            return RequestFailed("refused", f"the key in {self.key_variable} is missing or refused (status {status})")
        if status == 413 or (_TOO_LARGE if status == 429 else _CONTEXT).search(text):
            return RequestFailed("context", text)
        if status in (400, 422) and _REPLY_LIMIT.search(text) and not _TOO_SMALL.search(text):
            return RequestFailed("reply limit", text)
        is_permanent = (status < 500 and status not in (408, 409, 429)) or status in (501, 505)
        if is_permanent or _NO_CREDIT.search(text) or headers.get("x-should-retry") == "false":
            return RequestFailed("refused", text)
        with suppress(KeyError, ValueError):
            return RequestFailed("busy", text, max(0.0, float(headers["retry-after"])))
        return RequestFailed("busy", text)


def _secrets_in(url: str | None) -> list[str]:
    if url is None:
        return []
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    raise UsageError("The model's address is not an HTTP URL", "Give --llm-url one such as http://localhost:8000/v1.")
