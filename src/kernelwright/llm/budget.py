"""Prices, and a ledger that sets aside the most that each request can cost before it is sent."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kernelwright.core.attempts import Exchange
from kernelwright.llm.endpoints import Endpoint
from kernelwright.llm.usage import Tokens

SHORTEST_REPLY_TOKENS = 256
"""With less than this left, a request is not worth sending."""
CACHE_WRITE_FACTOR = 1.25
"""What the providers charge for a token that they put in the cache, over one that they do not."""


class OutOfBudget(Exception):
    """The text names the budget."""


@dataclass(frozen=True)
class Price:
    """US dollars for a million tokens."""

    input: float
    output: float
    listed: tuple[str, str] | None = None
    """The provider and the model in genai-prices' table, which also prices cached tokens and long prompts."""

    def of(self, tokens: Tokens) -> float:
        if self.listed:
            from genai_prices import Usage, calc_price

            usage = Usage(**{f"{name}_tokens": count for name, count in vars(tokens).items()})
            return float(calc_price(usage, self.listed[1], provider_id=self.listed[0]).total_price)
        input_tokens = tokens.input + (CACHE_WRITE_FACTOR - 1) * tokens.cache_write
        return (input_tokens * self.input + tokens.output * self.output) / 1e6

    def at_most(self, input_tokens: int, output_tokens: int) -> float:
        return self.of(Tokens(input_tokens, output_tokens, cache_write=input_tokens))


def list_price(endpoint: Endpoint) -> Price | None:
    """From the table that ships in genai-prices, for the servers of the providers that it knows."""
    return published_price(endpoint.provider, endpoint.model, endpoint.url)


def published_price(provider: str, model: str, url: str | None = None) -> Price | None:
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=1000, output_tokens=1000)
    try:
        found = (
            calc_price(usage, model, provider_api_url=url) if url else calc_price(usage, model, provider_id=provider)
        )
    except LookupError:
        return None
    return Price(float(found.input_price * 1000), float(found.output_price * 1000), (found.provider.id, model))


def tokens_of(exchange: Exchange) -> Tokens:
    return Tokens(exchange.input_tokens, exchange.output_tokens, exchange.cached_tokens, exchange.cache_write_tokens)


def most_tokens(text: str) -> int:
    """An upper estimate: code takes three to four bytes a token, and a chat's framing a few tokens more."""
    return len(text.encode()) // 2 + 32


class Ledger:
    """Thread-safe."""

    def __init__(
        self, price: Price | None, max_tokens: int | None, max_cost: float | None, earlier: Iterable[Exchange]
    ) -> None:
        self.price, self._max_tokens, self._max_cost = price, max_tokens, max_cost
        self.requests = self.input_tokens = self.output_tokens = self.cached_tokens = 0
        self._cost_usd, self._overrun = 0.0, 0
        self.estimated = False
        self._held: list[tuple[int, int]] = []
        self._changed = threading.Condition()
        for exchange in earlier:
            self.enter(exchange)

    @property
    def cost_usd(self) -> float | None:
        return self._cost_usd if self.price else None

    def enter(self, exchange: Exchange, limit: int | None = None) -> None:
        """Where a server's reasoning does not count towards the reply's `limit`, later requests leave room for it."""
        with self._changed:
            self._overrun = max(self._overrun, exchange.output_tokens - limit if limit else 0)
            self._cost_usd += self.price.of(tokens_of(exchange)) if self.price else 0.0
            self.cached_tokens += exchange.cached_tokens
            self.requests += 1
            self.input_tokens += exchange.input_tokens
            self.output_tokens += exchange.output_tokens
            self.estimated |= exchange.estimated

    @contextmanager
    def reserved(self, input_tokens: int, wanted: int) -> Iterator[int]:
        """Gives the reply's limit. Requests under way are waited for, rather than have this reply cut short."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._room(input_tokens)[0] >= wanted)
            room, budget = self._room(input_tokens)
            if room < min(wanted, SHORTEST_REPLY_TOKENS):
                raise OutOfBudget(budget)
            self._held.append(hold := (input_tokens, int(min(wanted, room))))
        try:
            yield hold[1]
        finally:
            with self._changed:
                self._held.remove(hold)
                self._changed.notify_all()

    def _room(self, input_tokens: int) -> tuple[float, str]:
        """The reply tokens that could still be paid for, and the budget that says so."""
        held = [(inputs, outputs + self._overrun) for inputs, outputs in (*self._held, (input_tokens, 0))]
        rooms = [(math.inf, "")]
        if self._max_tokens is not None:
            rooms.append(
                (self._max_tokens - self.input_tokens - self.output_tokens - sum(map(sum, held)), "token budget")
            )
        if self._max_cost is not None and self.price:
            left = self._max_cost - self._cost_usd - sum(self.price.at_most(*each) for each in held)
            each = (self.price.at_most(input_tokens, 1000) - self.price.at_most(input_tokens, 0)) / 1000
            rooms.append((left / each if each else math.copysign(math.inf, left), "cost budget"))
        return min(rooms)
