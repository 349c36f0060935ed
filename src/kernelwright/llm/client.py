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
from kernelwright.llm.budget import Ledger, OutOfBudget, Price, list_price, most_tokens
from kernelwright.llm.endpoints import Endpoint, FailureKind, RequestFailed, connect
from kernelwright.llm.prompts import MOST_DETAIL, Prompts

REPLY_TOKENS = 16384
LEAST_REPLY_TOKENS = 512
TRIES: dict[FailureKind, int] = {"busy": 7, "timeout": 3, "unreachable": 4}
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
_LIMIT_OPTIONS = ("max_tokens", "max_completion_tokens")
_OUR_OPTIONS = ("model", "messages", "system", "stream", "n")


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
    limit = next((options[option] for option in _LIMIT_OPTIONS if option in options), REPLY_TOKENS)
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"max_tokens is {limit!r}", "Give a whole number above 0.")
    fields = {key: value for key, value in options.items() if key not in _LIMIT_OPTIONS}
    endpoint = connect(name, url, fields, key_variable)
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
        self._unanswered: dict[object, Exchange] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def ask(self, template: str, facts: Mapping[str, Any], attempt: int | None = None) -> Exchange:
        """Raises OutOfBudget or ModelUnavailable."""
        failures: list[FailureKind] = []
        limits = self._limits
        while True:
            self._wait_for_turn()
            system, prompt, is_shortest = self._fitting(template, facts, limits)
            request = Exchange(
                search=self._search,
                attempt=attempt,
                purpose=template,
                model=self.model.endpoint.model,
                system=system,
                prompt=prompt,
            )
            try:
                exchange = self._send(request, limits.reply_tokens)
            except RequestFailed as failure:
                failures.append(failure.kind)
                if failure.kind in ("context", "reply limit"):
                    limits = self._tighter(limits, failure, len(prompt), is_shortest)
                elif time.monotonic() < self._deadline:
                    self._back_off(failure, failures.count(failure.kind))
            else:
                self._limits = limits if {"context", "reply limit"} & set(failures) else self._limits
                return exchange

    def close(self) -> None:
        """Requests under way are given up. They may be billed all the same, so their prompts are counted."""
        with self._lock:
            self._closed.set()
        for request_id, request in list(self._unanswered.items()):
            self._settle(request_id, self._unreturned(request, "the search ended before the reply came"))

    def _wait_for_turn(self) -> None:
        if self._closed.wait(max(0.0, min(self._not_before, self._deadline) - time.monotonic())):
            raise OutOfBudget("time budget")
        if time.monotonic() >= self._deadline:
            raise OutOfBudget("time budget")

    def _fitting(self, template: str, facts: Mapping[str, Any], limits: _Limits) -> tuple[str, str, bool]:
        """The fullest prompt that is shorter than any which the server has refused."""
        shortest = self.prompts.render(template, facts, detail=0)
        fuller = (self.prompts.render(template, facts, detail) for detail in range(MOST_DETAIL, 0, -1))
        prompt = next((each for each in fuller if len(each) < 0.9 * limits.refused_length), shortest)
        scrubbed = self.model.endpoint.scrubbed
        return scrubbed(self.prompts.render("system", facts, detail=0)), scrubbed(prompt), prompt == shortest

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

    def _send(self, request: Exchange, wanted: int) -> Exchange:
        estimate, request_id = most_tokens(request.system + request.prompt), object()
        with self.ledger.reserved(estimate, wanted) as limit:
            with self._lock:
                if self._closed.is_set() or (started := time.monotonic()) >= self._deadline:
                    raise OutOfBudget("time budget")
                self._unanswered[request_id] = request
            timeout_s = min(self.model.timeout_s, self._deadline - started)
            try:
                answer = self.model.endpoint.ask(request.system, request.prompt, limit, timeout_s)
            except RequestFailed as failure:
                failed = request.with_(problem=str(failure), seconds=time.monotonic() - started)
                self._settle(
                    request_id, self._unreturned(failed, str(failure)) if failure.kind == "timeout" else failed
                )
                raise
            thoughts, text = replies.without_reasoning(answer.text)
            exchange = request.with_(
                reply=text,
                reasoning=answer.reasoning + thoughts,
                cut_off=answer.cut_off,
                input_tokens=answer.input_tokens or estimate,
                output_tokens=answer.output_tokens or min(limit, most_tokens(answer.text + answer.reasoning)),
                estimated=answer.input_tokens is None or answer.output_tokens is None,
                seconds=time.monotonic() - started,
            )
            if not self._settle(request_id, exchange):
                raise OutOfBudget("time budget")
            return exchange

    @staticmethod
    def _unreturned(request: Exchange, problem: str) -> Exchange:
        return request.with_(problem=problem, input_tokens=most_tokens(request.system + request.prompt), estimated=True)

    def _settle(self, request_id: object, exchange: Exchange) -> bool:
        """False if the request was given up already."""
        with self._lock:
            if not self._unanswered.pop(request_id, None):
                return False
            price = self.ledger.price
            self.ledger.enter(exchange)
            self._keep(exchange.with_(cost_usd=price and price.of(exchange.input_tokens, exchange.output_tokens)))
            return True
