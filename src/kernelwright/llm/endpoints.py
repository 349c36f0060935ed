"""One request to an OpenAI-compatible server or to Anthropic's, with every failure put in the same terms."""

import importlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

from kernelwright.core.errors import UsageError

FailureKind = Literal["busy", "timeout", "unreachable", "context", "reply limit", "refused"]
_CONTEXT = re.compile(r"context[ _-]?(length|window|size|limit)|prompt is too long|too many tokens|max_model_len", re.I)
_REPLY_LIMIT = re.compile(r"max_(completion_|new_)?tokens", re.I)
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


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    cut_off: bool
    input_tokens: int | None
    output_tokens: int | None


class Endpoint(ABC):
    provider: str
    """The name of the SDK, and the start of its environment variables."""
    host: str

    def __init__(self, model: str, url: str | None, options: Mapping[str, Any], key_variable: str | None) -> None:
        """The provider's key goes only to the provider. Another server gets the one in `key_variable`, if any."""
        self.model, self.options = model, dict(options)
        self.url = url or os.environ.get(f"{self.provider.upper()}_BASE_URL") or None
        self._secrets = [*_secrets_in(self.url), *(os.environ.get(name, "").strip() for name in _PROVIDERS_KEYS)]
        self._address = urlsplit(self.url or f"https://{self.host}")
        self.server = self._address.hostname or ""
        is_provider = not url and self._address.scheme == "https" and f".{self.server}".endswith(f".{self.host}")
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
        except ImportError:
            raise UsageError(f"--llm needs the {self.provider} package", "Install the `llm` extra.") from None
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
    def _request(self, system: str, prompt: str, max_tokens: int, timeout_s: float) -> Answer: ...

    def ask(self, system: str, prompt: str, max_tokens: int, timeout_s: float) -> Answer:
        """Raises RequestFailed. It does not retry, as only its caller knows the budget."""
        try:
            return self._request(system, prompt, max_tokens, timeout_s)
        except self._sdk.APITimeoutError:
            raise RequestFailed("timeout", f"no reply in {timeout_s:.3g} s") from None
        except self._sdk.APIConnectionError as error:
            raise RequestFailed("unreachable", self.scrubbed(f"cannot connect: {error.__cause__ or error}")) from None
        except self._sdk.APIStatusError as error:
            raise self._classified(error) from None
        except (self._sdk.APIError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise RequestFailed("busy", f"the reply is not a chat message ({type(error).__name__})") from None

    def scrubbed(self, text: str) -> str:
        """Text that can be stored: no key, and no lone surrogate."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]") if len(secret) >= SHORTEST_SECRET else text
        return text.encode(errors="replace").decode()

    def _classified(self, error: Any) -> RequestFailed:
        status, text = error.status_code, " ".join(self.scrubbed(str(error)).split())[:500]
        if status < 400:
            return RequestFailed("refused", f"it redirects (status {status}). Give --llm-url the final address")
        if status in (401, 403) and not self.key_variable:
            return RequestFailed("refused", f"it wants a key (status {status}). Name its variable with --llm-key-env")
        if status in (401, 403):  # some servers quote a part of the key, which scrubbing would miss
            return RequestFailed("refused", f"the key in {self.key_variable} is missing or refused (status {status})")
        if status == 413 or (status != 429 and _CONTEXT.search(text)):
            return RequestFailed("context", text)
        if status in (400, 422) and _REPLY_LIMIT.search(text):
            return RequestFailed("reply limit", text)
        if (status < 500 and status not in (408, 409, 429)) or _NO_CREDIT.search(text):
            return RequestFailed("refused", text)
        with suppress(KeyError, ValueError):
            return RequestFailed("busy", text, max(0.0, float(error.response.headers["retry-after"])))
        return RequestFailed("busy", text)


class OpenAIEndpoint(Endpoint):
    provider, host = "openai", "api.openai.com"

    def _connect(self, key: str) -> Any:
        # OpenAI's reasoning models refuse the older name, and some local servers ignore the newer one.
        self._limit_name = "max_tokens" if self.url else "max_completion_tokens"
        return self._sdk.OpenAI(api_key=key, base_url=self.url, max_retries=0, http_client=self._http).chat.completions

    def _request(self, system: str, prompt: str, max_tokens: int, timeout_s: float) -> Answer:
        messages, name = [{"role": "system", "content": system}, {"role": "user", "content": prompt}], self._limit_name
        try:
            completion = self._client.create(
                model=self.model, messages=messages, timeout=timeout_s, extra_body=self.options, **{name: max_tokens}
            )
        except self._sdk.BadRequestError as error:
            if name != "max_tokens" or not re.search(r"(?i)use\W+max_completion_tokens", str(error)):
                raise
            self._limit_name = "max_completion_tokens"
            return self._request(system, prompt, max_tokens, timeout_s)
        choice, usage = completion.choices[0], completion.usage
        content = choice.message.content or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        thoughts = (getattr(choice.message, field, None) for field in ("reasoning_content", "reasoning"))
        return Answer(
            self.scrubbed(content),
            self.scrubbed(next((each for each in thoughts if isinstance(each, str)), "")),
            choice.finish_reason == "length",
            _count(usage, "prompt_tokens"),
            _count(usage, "completion_tokens"),
        )


class AnthropicEndpoint(Endpoint):
    provider, host = "anthropic", "api.anthropic.com"

    def _connect(self, key: str) -> Any:
        url = self.url and self.url.rstrip("/").removesuffix("/v1")  # the SDK adds it
        return self._sdk.Anthropic(api_key=key, base_url=url, max_retries=0, http_client=self._http).messages

    def _request(self, system: str, prompt: str, max_tokens: int, timeout_s: float) -> Answer:
        message = self._client.create(
            model=self.model,
            system=system,
            messages=[{"role": "user", "content": prompt}],
            max_tokens=max_tokens,
            timeout=timeout_s,
            extra_body=self.options,
        )
        return Answer(
            self.scrubbed("".join(block.text for block in message.content if block.type == "text")),
            self.scrubbed("".join(block.thinking for block in message.content if block.type == "thinking")),
            message.stop_reason in ("max_tokens", "model_context_window_exceeded"),
            _count(message.usage, "input_tokens"),
            _count(message.usage, "output_tokens"),
        )


def connect(model: str, url: str | None, options: Mapping[str, Any], key_variable: str | None) -> Endpoint:
    """Sends nothing yet. `openai:` or `anthropic:` before the name chooses the API; else Claude gets Anthropic's."""
    prefix, _, name = model.partition(":")
    if prefix not in ("openai", "anthropic"):
        prefix, name = "anthropic" if model.startswith("claude-") else "openai", model
    if not name.strip():
        raise UsageError("The model's name is empty", "Give --llm the name that the server knows it by.")
    return (AnthropicEndpoint if prefix == "anthropic" else OpenAIEndpoint)(name, url, options, key_variable)


def _count(usage: Any, field: str) -> int | None:
    value = getattr(usage, field, None)
    return value if isinstance(value, int) and value > 0 else None


def _secrets_in(url: str | None) -> list[str]:
    if url is None:
        return []
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return [parts.password or "", *(value for _, value in parse_qsl(parts.query))]
    raise UsageError("The model's address is not an HTTP URL", "Give --llm-url one such as http://localhost:8000/v1.")
