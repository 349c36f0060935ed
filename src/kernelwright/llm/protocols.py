"""OpenAI's chat completions and Responses API, and Anthropic's messages. Replies are streamed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kernelwright.core.errors import UsageError
from kernelwright.core.record import digest_of
from kernelwright.llm.endpoints import Answer, Endpoint, Request, StreamError
from kernelwright.llm.usage import tokens_in

FILTERED = "the provider's content filter stopped the reply"
LEAST_THINKING_TOKENS = 1024
"""Anthropic takes no smaller budget."""
_NOT_FOR_CHAT = re.compile(r"v1/responses|Responses API|not a chat model", re.I)
_NESTED_IN_RESPONSES = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}


def connect(model: str, url: str | None, options: Mapping[str, Any], key_variable: str | None) -> Endpoint:
    """Sends nothing yet. A prefix before the name chooses the API; with none, Claude gets Anthropic's."""
    prefix, _, name = model.partition(":")
    if prefix not in ("openai", "responses", "anthropic"):
        prefix, name = "anthropic" if model.startswith("claude-") else "openai", model
    if not name.strip():
        raise UsageError("The model's name is empty", "Give --llm the name that the server knows it by.")
    if prefix == "anthropic":
        return AnthropicEndpoint(name, url, options, key_variable)
    endpoint = OpenAIEndpoint(name, url, options, key_variable)
    endpoint.uses_responses = prefix == "responses"
    return endpoint


class OpenAIEndpoint(Endpoint):
    provider, host = "openai", "api.openai.com"
    optional = ("stream_options", "stream", "prompt_cache_key", "prompt_cache_breakpoint")
    uses_responses = False

    def _connect(self, key: str) -> Any:
        # OpenAI's reasoning models refuse the older name, and some local servers ignore the newer one.
        self._limit_name = "max_tokens" if self.url else "max_completion_tokens"
        return self._sdk.OpenAI(api_key=key, base_url=self.url, max_retries=0, http_client=self._http)

    def _request(self, request: Request, answer: Answer) -> None:
        if self.uses_responses:
            return self._respond(request, answer)
        limit_name = self._limit_name
        try:
            self._chat(request, answer, limit_name)
        except (self._sdk.BadRequestError, self._sdk.NotFoundError) as error:
            if limit_name == "max_tokens" and re.search(r"(?i)use\W+max_completion_tokens", str(error)):
                self._limit_name = "max_completion_tokens"
            elif _NOT_FOR_CHAT.search(str(error)):
                self.uses_responses = True
            else:
                raise
            self._request(request, answer)

    def _shared_fields(self, request: Request) -> dict[str, Any]:
        fields = {"model": self.model, "timeout": request.timeout_s, "stream": "stream" not in self.unsupported}
        if self.is_provider and "prompt_cache_key" not in self.unsupported:
            fields["prompt_cache_key"] = digest_of(request.system, request.parts[0])
        return fields

    def _messages(self, request: Request, kind: str) -> list[dict[str, Any]]:
        """Other servers cache any prefix by themselves, and some take only a string."""
        content: Any = "".join(request.parts)
        if self.is_provider and "prompt_cache_breakpoint" not in self.unsupported:
            content = _blocks(request.parts, kind, {"prompt_cache_breakpoint": {"mode": "explicit"}})
        return [{"role": "system", "content": request.system}, {"role": "user", "content": content}]

    def _chat(self, request: Request, answer: Answer, limit_name: str) -> None:
        fields = self._shared_fields(request) | {limit_name: request.max_tokens}
        if fields["stream"] and "stream_options" not in self.unsupported:
            fields["stream_options"] = {"include_usage": True}
        messages = self._messages(request, "text")
        reply = self._client.chat.completions.create(messages=messages, extra_body=self.options, **fields)
        for chunk in self._events(reply, request):
            answer.tokens = tokens_in(chunk.get("usage"), "openai", "chat") or answer.tokens
            for choice in (chunk.get("choices") or ())[:1]:
                delta, finish = choice.get("delta") or choice.get("message") or {}, choice.get("finish_reason")
                content = delta.get("content") or ""
                answer.text += content if isinstance(content, str) else _joined(content, "text")
                thoughts = (delta.get(field) for field in ("reasoning_content", "reasoning"))
                answer.reasoning += next((each for each in thoughts if isinstance(each, str)), "")
                answer.refusal += delta.get("refusal") or FILTERED * (finish == "content_filter")
                answer.cut_off |= finish == "length"
                answer.is_whole |= bool(finish) or "message" in choice
        answer.is_whole |= bool(answer.tokens and answer.text)  # some servers give no reason, but usage comes last

    def _respond(self, request: Request, answer: Answer) -> None:
        options = {"store": False, **self.options}
        for name, (group, field) in _NESTED_IN_RESPONSES.items():
            if name in options:
                options[group] = {field: options.pop(name), **options.get(group, {})}
        reply = self._client.responses.create(
            input=self._messages(request, "input_text"),
            max_output_tokens=request.max_tokens,
            extra_body=options,
            **self._shared_fields(request),
        )
        for event in self._events(reply, request):
            if event.get("type") == "error":
                raise StreamError(event)
            if event.get("type") == "response.output_text.delta":
                answer.text += event["delta"]
            if (response := event.get("response", event)).get("status") in ("completed", "incomplete", "failed"):
                _read_response(response, answer)


def _read_response(response: Mapping[str, Any], answer: Answer) -> None:
    answer.tokens = tokens_in(response.get("usage"), "openai", "responses")
    if response["status"] == "failed":
        raise StreamError(response.get("error"))
    why = (response.get("incomplete_details") or {}).get("reason")
    parts = [part for item in response["output"] for key in ("summary", "content") for part in item.get(key) or ()]
    answer.text = _joined([part for part in parts if part["type"] == "output_text"], "text") or answer.text
    answer.reasoning = _joined([part for part in parts if part["type"] in ("summary_text", "reasoning_text")], "text")
    answer.refusal = _joined(parts, "refusal") or FILTERED * (why == "content_filter")
    answer.cut_off, answer.is_whole = response["status"] == "incomplete" and not answer.refusal, True


class AnthropicEndpoint(Endpoint):
    provider, host = "anthropic", "api.anthropic.com"
    optional = ("cache_control",)

    def _connect(self, key: str) -> Any:
        url = self.url and self.url.rstrip("/").removesuffix("/v1")  # the SDK adds it
        return self._sdk.Anthropic(api_key=key, base_url=url, max_retries=0, http_client=self._http).messages

    @property
    def thinking_tokens(self) -> int:
        thinking = self.options.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, Mapping) else None
        return budget if isinstance(budget, int) else 0

    def _options_within(self, max_tokens: int) -> dict[str, Any]:
        """Thinking counts towards the reply's limit, so it gives way when that is cut."""
        options = dict(self.options)
        if self.thinking_tokens >= max_tokens:
            thinking = options.pop("thinking")
            if max_tokens // 2 >= LEAST_THINKING_TOKENS:
                options["thinking"] = {**thinking, "budget_tokens": max_tokens // 2}
        return options

    def _request(self, request: Request, answer: Answer) -> None:
        mark = {} if "cache_control" in self.unsupported else {"cache_control": {"type": "ephemeral"}}
        reply = self._client.create(
            model=self.model,
            system=request.system,
            messages=[{"role": "user", "content": _blocks(request.parts, "text", mark)}],
            max_tokens=request.max_tokens,
            stream=True,
            timeout=request.timeout_s,
            extra_body=self._options_within(request.max_tokens),
        )
        usage: dict[str, Any] = {}
        for event in self._events(reply, request):
            change = event.get("message") or event.get("delta") or event.get("content_block") or event
            blocks = change.get("content") or [change]
            answer.text += _joined(blocks, "text")
            answer.reasoning += _joined(blocks, "thinking")
            counts = event.get("usage") or change.get("usage") or {}
            usage |= {name: count for name, count in counts.items() if count is not None}  # they are running totals
            if counts:
                answer.tokens = tokens_in(usage, "anthropic", "default")
            if stop := change.get("stop_reason"):
                answer.cut_off, answer.is_whole = stop in ("max_tokens", "model_context_window_exceeded"), True
            if stop == "refusal":
                answer.refusal = (change.get("stop_details") or {}).get("explanation") or "no reason was given"


def _blocks(parts: Sequence[str], kind: str, cache_mark: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each but the last ends a prefix that later prompts repeat."""
    return [{"type": kind, "text": part, **cache_mark} for part in parts[:-1]] + [{"type": kind, "text": parts[-1]}]


def _joined(blocks: Sequence[Mapping[str, Any]], field: str) -> str:
    return "".join(block.get(field) or "" for block in blocks)
