import os
import time
from contextlib import ExitStack

import pytest
from scripted_model import ScriptedModel

from kernelwright.llm import client as clients
from kernelwright.llm.budget import Ledger
from kernelwright.llm.client import Client, open_model
from kernelwright.llm.prompts import Prompts


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "ANTHROPIC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda *script: servers.enter_context(ScriptedModel(*script))


@pytest.fixture
def connect(write, monkeypatch):
    """Gives a function that asks, with the exchanges that were kept as its attribute `kept`."""
    monkeypatch.setattr(clients, "FIRST_PAUSE_S", 0.001)
    prompts = Prompts(write("prompts/write.md", "Short.{{ ' Long.' * 500 * detail }}").parent)

    def connected(
        url, name="local", timeout_s=60, seconds=120, max_tokens=None, max_cost=None, key=None, price=(2, 10), **options
    ):
        model, kept = open_model(name, url, options, price, timeout_s, key), []
        ledger = Ledger(model.price, max_tokens, max_cost, ())
        client = Client(model, prompts, ledger, "search", time.monotonic() + seconds, kept.append)

        def ask():
            return client.ask("write", {"language": "cpp"})

        ask.kept, ask.ledger, ask.client = kept, ledger, client
        return ask

    return connected
