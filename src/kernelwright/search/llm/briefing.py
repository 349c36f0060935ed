"""The variables that every prompt may use."""

from typing import Any

from kernelwright import languages
from kernelwright.core.policy import Policy
from kernelwright.languages import Language


def brief(language: Language, reference: str, signature: str, device: str) -> dict[str, Any]:
    """Those that tell of a search's history are empty."""
    return {
        "language": language.name,
        "notes": language.notes.strip(),
        "example_task": languages.EXAMPLE_TASK,
        "example": language.example.strip() + "\n",
        "reference": reference.strip(),
        "signature": signature,
        "device": device,
        **dict.fromkeys(("precedents", "relatives", "tried", "offers"), ()),
        "steps": "",
        "needs_patch": False,
        **dict.fromkeys(("standing", "parent", "guidance", "advice", "mishap", "original", "direction", "profile"), ""),
    }


def mode_of(policy: Policy) -> str:
    tf32 = f" TF32 is {'' if policy.allow_tf32 else 'not '}allowed in matmuls." * (policy.device != "cpu")
    mode = f"{'train' if policy.train else 'eval'} mode, with{'' if policy.backward else 'out'} gradients"
    sizes = f" These sizes vary: {', '.join(policy.dynamic)}." * bool(policy.dynamic)
    return f"It runs on {policy.device} in {mode}.{sizes}{tf32}"
