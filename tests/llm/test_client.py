"""Each way in which a server fails, through both SDKs."""

import socket
import time

import pytest
from scripted_model import Reply

from kernelwright.core.errors import UsageError
from kernelwright.llm.budget import OutOfBudget, published_price
from kernelwright.llm.client import ModelUnavailable, open_model

KEY = "sk-made-up-for-this-test"
both = pytest.mark.parametrize("name", ["local", "claude-local"])


@both
def test_a_reply_is_kept_with_its_reasoning_and_cost(serve, connect, name):
    server = serve(Reply("<think>more</think>answer", reasoning="some ", cut_off=True, tokens=(1000, 200)))
    ask = connect(server.url, name, temperature=0.5)
    exchange = ask()
    assert (exchange.reply, exchange.reasoning, exchange.cut_off) == ("answer", "some more", True)
    assert ask.kept[0].cost_usd == pytest.approx(0.004) and ask.kept[0].prompt == server.prompts[0]
    assert server.requests[0]["path"] == ("/v1/chat/completions" if name == "local" else "/v1/messages")
    assert server.requests[0]["temperature"] == 0.5


@both
def test_passing_trouble_is_waited_out(serve, connect, name):
    limited = Reply("slow down", status=429, headers={"retry-after": "0.3"})
    server = serve(limited, Reply("overloaded", status=529), Reply(raw=b"<html>"), Reply(raw=b"{}"), "answer")
    ask, started = connect(server.url, name), time.monotonic()
    assert ask().reply == "answer" and time.monotonic() - started >= 0.3
    assert [bool(each.problem) for each in ask.kept] == [True] * 4 + [False]


@both
def test_a_silent_server_is_given_up_on_and_its_prompts_are_counted(serve, connect, name):
    ask = connect(serve(Reply(delay_s=600)).url, name, timeout_s=0.1)
    with pytest.raises(ModelUnavailable, match="no reply in"):
        ask()
    assert len(ask.kept) == 3 and ask.ledger.input_tokens and ask.ledger.estimated


def test_a_closed_port_is_given_up_on(connect):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(ModelUnavailable, match="cannot connect"):
            connect(f"http://127.0.0.1:{ours.getsockname()[1]}/v1")()


@both
def test_an_empty_reply_without_counts_is_estimated(serve, connect, name):
    exchange = connect(serve(Reply(None, tokens=None)).url, name)()
    assert exchange.reply == "" and exchange.estimated and exchange.input_tokens > len(exchange.prompt) / 4


@both
def test_a_full_context_window_shortens_this_prompt_and_later_ones(serve, connect, name):
    def small_window(request):
        return "answer" if len(request["prompt"]) < 4000 else Reply("maximum context length exceeded", status=400)

    server = serve(small_window)
    ask = connect(server.url, name)
    assert 1000 < len(ask().prompt) < 4000
    sent = len(server.requests)
    assert ask().reply == "answer" and len(server.requests) == sent + 1


def test_a_prompt_that_never_fits_does_not_cut_later_replies_short(serve, connect):
    server = serve(Reply("prompt is too long", status=400))
    ask = connect(server.url)
    with pytest.raises(ModelUnavailable, match="too long"):
        ask()
    server.script = ["answer"]
    ask()
    assert server.requests[-1]["max_tokens"] == server.requests[0]["max_tokens"]


def test_a_servers_own_limit_on_replies_is_found(serve, connect):
    def picky(request):
        if "max_tokens" in request:
            return Reply("Unsupported parameter. Use 'max_completion_tokens' instead.", status=400)
        return "answer" if request["max_completion_tokens"] <= 4096 else Reply("max_tokens is too large", status=400)

    assert connect(serve(picky).url)().reply == "answer"


@both
@pytest.mark.parametrize("status", [401, 404])
def test_a_refusal_is_not_retried_and_does_not_quote_the_key(serve, connect, monkeypatch, name, status):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server = serve(Reply(f"no such thing as {KEY}", status=status))
    ask = connect(server.url, name, key="OPENAI_API_KEY")
    with pytest.raises(ModelUnavailable) as refusal:
        ask()
    assert [KEY in request["headers"] for request in server.requests] == [True]
    assert KEY not in f"{refusal.value} {ask.kept}"


@both
def test_another_server_gets_only_the_key_that_is_named_for_it(serve, connect, monkeypatch, name):
    server = serve("answer")
    for provider in ("OPENAI", "ANTHROPIC"):
        for variable in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"{provider}_{variable}", KEY)
        monkeypatch.setenv(f"{provider}_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Gateway: {KEY}")
        monkeypatch.setenv(f"{provider}_BASE_URL", server.url)
    monkeypatch.setenv("ITS_KEY", "named-for-this-server")
    with_password = server.url.replace("//", "//a:b@")
    for url, key in ((server.url, None), (None, None), (server.url, "ITS_KEY"), (with_password, None)):
        assert connect(url, name, key=key)().reply == "answer"
    headers = [request["headers"] for request in server.requests]
    assert not any(KEY in each for each in headers)
    assert ["named-for-this-server" in each for each in headers] == [False, False, True, False]
    assert "Basic YTpi" in headers[-1]
    with pytest.raises(UsageError, match="names no variable") as refusal:
        connect(server.url, name, key=KEY)
    assert KEY not in str(refusal.value)


def test_the_provider_gets_its_own_key(monkeypatch):
    """Nothing is sent."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    addresses = {"https://eu.api.openai.com/v1": True, "http://api.openai.com": False, "https://xapi.openai.com": False}
    assert open_model("gpt-4o", None, {}, (1, 1), 1).endpoint.key_variable == "OPENAI_API_KEY"
    for address, gets_it in addresses.items():
        monkeypatch.setenv("OPENAI_BASE_URL", address)
        assert bool(open_model("gpt-4o", None, {}, (1, 1), 1).endpoint.key_variable) == gets_it


@both
def test_a_redirect_is_not_followed(serve, connect, name):
    elsewhere = serve("answer")
    with pytest.raises(ModelUnavailable, match="redirects"):
        connect(serve(Reply(status=307, headers={"Location": f"{elsewhere.url}/messages"})).url, name)()
    assert not elsewhere.requests


@pytest.mark.parametrize(("budget", "limit"), [("max_tokens", 20_000), ("max_cost", 0.1)])
def test_a_model_that_uses_all_it_may_stays_in_budget(serve, connect, budget, limit):
    server = serve(lambda request: Reply(tokens=(len(request["prompt"]) // 3, min(3000, request["max_tokens"]))))
    ask = connect(server.url, **{budget: limit})
    with pytest.raises(OutOfBudget, match="token" if budget == "max_tokens" else "cost"):
        while True:
            ask()
    spent = ask.ledger.cost_usd if budget == "max_cost" else ask.ledger.input_tokens + ask.ledger.output_tokens
    assert 0.8 * limit < spent <= limit


def test_a_long_retry_after_does_not_outlast_the_budget(serve, connect):
    with pytest.raises(OutOfBudget, match="time"):
        connect(serve(Reply(status=429, headers={"retry-after": "3600"})).url, seconds=0.3)()


def test_hosted_models_have_prices_and_need_keys():
    assert published_price("openai", "gpt-4o").output > published_price("openai", "gpt-4o").input > 0
    assert published_price("openai", "no-such-model") is None
    with pytest.raises(UsageError, match="Set ANTHROPIC_API_KEY"):
        open_model("claude-any", None, {}, None, 1)
