"""Token counts, from each API's own way of reporting them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tokens:
    input: int
    """All of the prompt, cached or not."""
    output: int
    """All that is billed as output, reasoning included."""
    cache_read: int = 0
    cache_write: int = 0


def tokens_in(usage: Any, provider: str, flavor: str) -> Tokens | None:
    """None if the server gave no counts that make sense."""
    if not isinstance(usage, dict):
        return None
    from genai_prices import extract_usage

    try:
        found = extract_usage({"usage": usage}, provider_id=provider, api_flavor=flavor).usage
    except (TypeError, ValueError):
        return None
    names = ("input", "output", "output_reasoning", "cache_read", "cache_write")
    prompt, output, reasoning, read, written = (int(found.reported_value(f"{name}_tokens")) for name in names)
    # xAI and Gemini leave reasoning out of the completion's count, but not out of the total.
    total = usage.get("total_tokens")
    output = max(output + reasoning * (reasoning > output), total - prompt if isinstance(total, int) else 0)
    read = min(read, prompt)
    return Tokens(prompt, output, read, min(written, prompt - read)) if prompt else None
