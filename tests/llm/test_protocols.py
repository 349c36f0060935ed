"""What each provider's API does in its own way."""

import pytest
from scripted_model import Reply

from kernelwright.core.errors import UsageError
from kernelwright.languages import find
from kernelwright.llm.budget import OutOfBudget, published_price
from kernelwright.llm.client import ModelUnavailable
from kernelwright.llm.prompts import Prompts
from kernelwright.llm.usage import Tokens
from kernelwright.search.llm.briefing import brief

every = pytest.mark.parametrize("name", ["local", "responses:local", "claude-local"])
CHAT = {"prompt_tokens": 1000, "completion_tokens": 100}
ANTHROPIC = {"input_tokens": 100, "cache_read_input_tokens": 700, "cache_creation_input_tokens": 200}


@every
@pytest.mark.parametrize("whole", [False, True])
def test_a_reply_is_streamed_or_taken_whole(serve, connect, name, whole):
    server = serve(Reply("an answer", reasoning="hm", cut_off=True, whole=whole))
    exchange = connect(server.url, name)()
    assert server.requests[0]["stream"] is True
    assert (exchange.reply, exchange.reasoning, exchange.cut_off) == ("an answer", "hm", True)
    assert (exchange.input_tokens, exchange.output_tokens, exchange.estimated) == (100, 50, False)


@pytest.mark.parametrize(
    ("name", "usage", "counts"),
    [
        (
            "gpt",
            CHAT | {"total_tokens": 1100, "completion_tokens_details": {"reasoning_tokens": 60}},
            (1000, 100, 0, 0),
        ),
        (
            "grok",
            CHAT | {"total_tokens": 1160, "completion_tokens_details": {"reasoning_tokens": 60}},
            (1000, 160, 0, 0),
        ),
        ("grok", CHAT | {"completion_tokens_details": {"reasoning_tokens": 900}}, (1000, 1000, 0, 0)),
        ("gpt", CHAT | {"prompt_tokens_details": {"cached_tokens": 768}}, (1000, 100, 768, 0)),
        ("claude-any", ANTHROPIC | {"output_tokens": 100}, (1000, 100, 700, 200)),
        (
            "responses:gpt",
            {"input_tokens": 9, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 4}},
            (9, 5, 4, 0),
        ),
    ],
)
def test_tokens_are_counted_as_each_provider_reports_them(serve, connect, name, usage, counts):
    ask = connect(serve(Reply("answer", usage=usage)).url, name)
    each = ask()
    assert (each.input_tokens, each.output_tokens, each.cached_tokens, each.cache_write_tokens) == counts
    assert ask.ledger.cost_usd == pytest.approx((2 * counts[0] + 0.5 * counts[3] + 10 * counts[1]) / 1e6)


def test_listed_prices_know_caches_and_other_providers():
    """Nothing is sent."""
    price = published_price("anthropic", "claude-sonnet-4-0")
    assert price.of(Tokens(1000, 100, 700, 200)) == pytest.approx((100 * 3 + 700 * 0.3 + 200 * 3.75 + 100 * 15) / 1e6)
    assert published_price("openai", "grok-4", "https://api.x.ai/v1").listed == ("x-ai", "grok-4")
    assert published_price("openai", "gpt-4o", "http://127.0.0.1:8000/v1") is None


def test_reasoning_beyond_the_replys_limit_stays_in_budget(serve, connect):
    def reply(request):
        counts = {"prompt_tokens": 2000, "completion_tokens": request["max_tokens"]}
        return Reply("answer", usage=counts | {"total_tokens": 2000 + request["max_tokens"] + 20_000})

    ask = connect(serve(reply).url, max_cost=1, max_completion_tokens=1000)
    with pytest.raises(OutOfBudget, match="cost"):
        while True:
            ask()
    assert 0.75 < ask.ledger.cost_usd <= 1


def test_a_request_over_a_minutes_tokens_is_shrunk_and_never_sent_twice(serve, connect):
    def limited(request):
        too_large = "Request too large for gpt on tokens per min (TPM): Limit 5000. The tokens must be reduced"
        return "answer" if len(request["prompt"]) // 4 + request["max_tokens"] < 5000 else Reply(too_large, status=429)

    server = serve(limited)
    assert connect(server.url)().reply == "answer"
    assert len({(each["prompt"], each["max_tokens"]) for each in server.requests}) == len(server.requests) > 1


@every
@pytest.mark.parametrize(
    "reply",
    [
        Reply("`max_tokens` must be greater than `thinking.budget_tokens`", status=400),
        Reply("not implemented", status=501),
        Reply("gone for good", status=500, headers={"x-should-retry": "false"}),
        Reply(broken_by={"type": "invalid_request_error", "message": "bad field"}),
    ],
)
def test_a_permanent_error_is_not_retried(serve, connect, name, reply):
    server = serve(reply)
    with pytest.raises(ModelUnavailable, match=reply.text[-12:] or "bad field"):
        connect(server.url, name)()
    assert len(server.requests) == 1


def test_thinking_always_fits_in_the_replys_limit(serve, connect):
    server, thinking = serve("answer"), {"type": "enabled", "budget_tokens": 30_000}
    for budget in (None, 12_000, 4000):
        connect(server.url, "claude-any", max_tokens=budget, thinking=thinking)()
    (full, cut, least) = server.requests
    assert (full["max_tokens"], full["thinking"]) == (46_384, thinking)
    assert 1024 <= cut["thinking"]["budget_tokens"] < cut["max_tokens"] < 12_000
    assert "thinking" not in least
    with pytest.raises(UsageError, match="leaves no reply"):
        connect(server.url, "claude-any", max_completion_tokens=30_000, thinking=thinking)


@every
def test_a_refusal_is_named_and_three_in_a_row_end_the_asking(serve, connect, name):
    ask = connect(serve(Reply(None, refusal="I cannot help"), "answer", Reply(None, refusal="No")).url, name)
    assert [ask().refusal for _ in range(4)] == ["I cannot help", "", "No", "No"]
    with pytest.raises(ModelUnavailable, match="refused 3 requests in a row: No"):
        ask()


@pytest.mark.parametrize("name", ["local", "responses:local"])
def test_a_content_filter_is_named(serve, connect, name):
    exchange = connect(serve(Reply("half an", filtered=True)).url, name)()
    assert "content filter" in exchange.refusal and not exchange.cut_off


def test_a_model_that_only_the_responses_api_serves_is_asked_there(serve, connect):
    moved = Reply("This model is only supported in v1/responses and not in v1/chat/completions.", status=404)
    server = serve(lambda request: "answer" if request["path"] == "/v1/responses" else moved)
    ask = connect(server.url, reasoning_effort="high")
    assert [ask().reply, ask().reply] == ["answer"] * 2 and len(server.requests) == 3
    sent = server.requests[-1]
    assert (sent["reasoning"], sent["store"], sent["max_output_tokens"]) == ({"effort": "high"}, False, 16384)
    assert "reasoning_effort" not in sent


@every
@pytest.mark.parametrize("cause", ["eof", "reset", "silence", "pings", {"type": "overloaded_error", "message": "busy"}])
def test_a_stream_that_breaks_off_is_counted_and_asked_for_again(serve, connect, name, cause):
    waits = cause in ("silence", "pings")
    ask = connect(serve(Reply("x" * 600, broken_by=cause), "answer").url, name, timeout_s=0.5 if waits else 60)
    assert ask().reply == "answer"
    broken = ask.kept[0]
    assert broken.problem and broken.estimated and not broken.reply and broken.output_tokens >= 300


@pytest.mark.parametrize(
    ("field", "words"), [("stream_options", "Unknown: stream_options"), ("stream", "Verify to stream")]
)
def test_a_field_that_the_server_refuses_is_left_out(serve, connect, field, words):
    server = serve(lambda request: Reply(words, status=400) if request.get(field) else "answer")
    ask = connect(server.url)
    assert [ask().reply, ask().reply] == ["answer"] * 2 and len(server.requests) == 3


@every
def test_the_prefix_that_prompts_share_is_marked_for_the_cache(serve, connect, name):
    server, mark = serve("answer"), "cache_control" if name == "claude-local" else "prompt_cache_breakpoint"
    client = connect(server.url, name).client
    client.prompts, client.model.endpoint.is_provider = Prompts(), True
    facts = brief(find("cpp"), "class Model: ...", "forward(x)", "Two cores") | {"standing": "", "original": ""}
    for more in ({"mishap": ""}, {"mishap": "It was empty.", "guidance": "Tile."}):
        assert client.ask("write", facts | more).prompt == server.prompts[-1]
    first, second = server.requests
    assert first["content"][0] == second["content"][0] and first["content"][0]["text"].endswith("Two cores")
    assert [mark in block for block in second["content"]] == [True, True, False]
    assert name == "claude-local" or first["prompt_cache_key"] == second["prompt_cache_key"]
