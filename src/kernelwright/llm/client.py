"""Asking a model within a budget: retries, shorter prompts for a full context window, and a record of each request."""

import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kernelwright.core.attempts import Exchange
from kernelwright.core.errors import UsageError
from kernelwright.llm import replies
from kernelwright.llm.budget import Ledger, OutOfBudget, Price, list_price, most_tokens, tokens_of
from kernelwright.llm.endpoints import Answer, Endpoint, FailureKind, Request, RequestFailed
from kernelwright.llm.prompts import MOST_DETAIL, Prompts
from kernelwright.llm.protocols import connect
from kernelwright.llm.usage import Tokens

REPLY_TOKENS = 16384
LEAST_REPLY_TOKENS = 512
TRIES: dict[FailureKind, int] = {"busy": 7, "timeout": 3, "unreachable": 4}
MOST_REFUSALS = 3
"""In a row."""
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
_LIMIT_OPTIONS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_OUR_OPTIONS = ("model", "messages", "input", "system", "stream", "n")


class ModelUnavailable(Exception):
    """Asking again will not help."""

    def __init__(self, failure: RequestFailed) -> None:
        super().__init__(str(failure))
        self.kind = failure.kind


@dataclass(frozen=True)
class Model:
    """A model that is ready to be asked."""

    endpoint: Endpoint
    price: Price | None
    reply_tokens: int
    timeout_s: float


def open_model(
    name: str,
    url: str | None,
    options: Mapping[str, Any],
    price: tuple[float, float] | None,
    timeout_s: float,
    key_variable: str | None = None,
) -> Model:
    """Finds what is wrong with the settings before any work is spent. Sends nothing."""
    if taken := [option for option in options if option in _OUR_OPTIONS]:
        raise UsageError(f"The request's field {taken[0]} cannot be changed", "Leave it out of --llm-option.")
    fields = {key: value for key, value in options.items() if key not in _LIMIT_OPTIONS}
    endpoint = connect(name, url, fields, key_variable)
    thinking = endpoint.thinking_tokens
    limit = next((options[option] for option in _LIMIT_OPTIONS if option in options), REPLY_TOKENS + thinking)
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"max_tokens is {limit!r}", "Give a whole number above 0.")
    if limit <= thinking:
        cause = f"max_tokens is {limit}, which leaves no reply after {thinking} tokens of thinking"
        raise UsageError(cause, "Raise it above thinking's budget_tokens, or leave it out.")
    return Model(endpoint, Price(*price) if price else list_price(endpoint), limit, timeout_s)


@dataclass(frozen=True)
class _Limits:
    """What a server will take."""

    reply_tokens: int
    refused_length: float = math.inf


class Client:
    """Thread-safe. Limits that a request has succeeded with hold for every later one."""

    def __init__(
        self,
        model: Model,
        prompts: Prompts,
        ledger: Ledger,
        search: str,
        deadline: float,
        keep: Callable[[Exchange], None],
    ) -> None:
        self.model, self.prompts, self.ledger = model, prompts, ledger
        self._search, self._deadline, self._keep = search, deadline, keep
        self._limits = _Limits(model.reply_tokens)
        self._not_before = 0.0
        self._refusals = 0
        self._unanswered: dict[object, tuple[Exchange, Answer, int]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def ask(self, template: str, facts: Mapping[str, Any], attempt: int | None = None) -> Exchange:
        """Raises OutOfBudget or ModelUnavailable."""
        failures: list[FailureKind] = []
        limits = self._limits
        while True:
            self._wait_for_turn()
            system, parts, is_shortest = self._fitting(template, facts, limits)
            prompt = "".join(parts)
            request = Exchange(
                search=self._search,
                attempt=attempt,
                purpose=template,
                model=self.model.endpoint.model,
                system=system,
                prompt=prompt,
            )
            try:
                exchange = self._send(request, parts, limits.reply_tokens)
            except RequestFailed as failure:
                failures.append(failure.kind)
                if failure.kind in ("context", "reply limit"):
                    limits = self._tighter(limits, failure, len(prompt), is_shortest)
                elif time.monotonic() < self._deadline:
                    self._back_off(failure, failures.count(failure.kind))
            else:
                self._limits = limits if {"context", "reply limit"} & set(failures) else self._limits
                self._refusals = self._refusals + 1 if exchange.refusal else 0
                if self._refusals >= MOST_REFUSALS:
                    cause = f"it refused {MOST_REFUSALS} requests in a row: {exchange.refusal}"
                    raise ModelUnavailable(RequestFailed("declined", cause))
                return exchange

    def close(self) -> None:
        """Requests under way are given up. They may be billed all the same, so they are counted."""
        with self._lock:
            self._closed.set()
        for request_id, (request, answer, limit) in list(self._unanswered.items()):
            dropped = request.with_(problem="the search ended before the reply came")
            self._settle(request_id, _counted(dropped, answer, limit))

    def _wait_for_turn(self) -> None:
        if self._closed.wait(max(0.0, min(self._not_before, self._deadline) - time.monotonic())):
            raise OutOfBudget("time budget")
        if time.monotonic() >= self._deadline:
            raise OutOfBudget("time budget")

    def _fitting(self, template: str, facts: Mapping[str, Any], limits: _Limits) -> tuple[str, tuple[str, ...], bool]:
        """The fullest prompt that is shorter than any which the server has refused."""
        shortest = self.prompts.parts(template, facts, detail=0)
        fuller = (self.prompts.parts(template, facts, detail) for detail in range(MOST_DETAIL, 0, -1))
        parts = next((each for each in fuller if sum(map(len, each)) < 0.9 * limits.refused_length), shortest)
        scrubbed, system = self.model.endpoint.scrubbed, self.prompts.render("system", facts, detail=0)
        return scrubbed(system), tuple(map(scrubbed, parts)), parts == shortest

    @staticmethod
    def _tighter(limits: _Limits, failure: RequestFailed, length: int, is_shortest: bool) -> _Limits:
        """Some servers count the reply's limit against the window, so a generous one gives way first."""
        if failure.kind == "context" and not is_shortest and limits.reply_tokens <= REPLY_TOKENS // 4:
            return replace(limits, refused_length=length)
        if limits.reply_tokens > LEAST_REPLY_TOKENS:
            return replace(limits, reply_tokens=limits.reply_tokens // 2)
        raise ModelUnavailable(failure) from None

    def _back_off(self, failure: RequestFailed, count: int) -> None:
        if count >= TRIES.get(failure.kind, 0):
            raise ModelUnavailable(failure) from None
        pause = min(LONGEST_PAUSE_S, FIRST_PAUSE_S * 2 ** (count - 1)) * random.uniform(0.75, 1.0)
        pause = pause if failure.retry_after_s is None else failure.retry_after_s
        self._not_before = max(self._not_before, time.monotonic() + pause)

    def _send(self, request: Exchange, parts: tuple[str, ...], wanted: int) -> Exchange:
        estimate, request_id, answer = most_tokens(request.system + request.prompt), object(), Answer()
        with self.ledger.reserved(estimate, wanted) as limit:
            with self._lock:
                if self._closed.is_set() or (started := time.monotonic()) >= self._deadline:
                    raise OutOfBudget("time budget")
                self._unanswered[request_id] = request, answer, limit
            timeout_s = min(self.model.timeout_s, self._deadline - started)
            try:
                self.model.endpoint.ask(Request(request.system, parts, limit, timeout_s, started), answer)
            except RequestFailed as failure:
                failed = request.with_(problem=str(failure), seconds=time.monotonic() - started)
                is_billed = failure.kind == "timeout" or answer.text or answer.reasoning or answer.tokens
                self._settle(request_id, _counted(failed, answer, limit) if is_billed else failed)
                raise
            thoughts, text = replies.without_reasoning(answer.text)
            exchange = _counted(request, answer, limit).with_(
                reply=text,
                reasoning=answer.reasoning + thoughts,
                cut_off=answer.cut_off,
                refusal=answer.refusal,
                seconds=time.monotonic() - started,
            )
            if not self._settle(request_id, exchange):
                raise OutOfBudget("time budget")
            return exchange

    def _settle(self, request_id: object, exchange: Exchange) -> bool:
        """False if the request was given up already."""
        with self._lock:
            if not (sent := self._unanswered.pop(request_id, None)):
                return False
            price = self.ledger.price
            self.ledger.enter(exchange, limit=sent[2])
            self._keep(exchange.with_(cost_usd=price and price.of(tokens_of(exchange))))
            return True


def _counted(request: Exchange, answer: Answer, limit: int) -> Exchange:
    """With the server's counts, or else with upper estimates for the prompt and for what came of the reply."""
    tokens, came = (
        answer.tokens or Tokens(most_tokens(request.system + request.prompt), 0),
        answer.text + answer.reasoning,
    )
    is_exact = bool(answer.tokens and answer.is_whole and (tokens.output or not came))
    return request.with_(
        input_tokens=tokens.input,
        output_tokens=tokens.output if is_exact or not came else max(tokens.output, min(limit, most_tokens(came))),
        cached_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        estimated=not is_exact,
    )
