"""Judges candidates: right against float64 on varied inputs, then timed against PyTorch."""

from kernelwright.referee.entry import appointment, check_task, judge, profile, reference_as_candidate

__all__ = ["appointment", "check_task", "judge", "profile", "reference_as_candidate"]
