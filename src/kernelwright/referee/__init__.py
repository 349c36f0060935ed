"""Judges candidates: right against float64 on varied inputs, then timed against PyTorch."""

from kernelwright.referee.entry import check, early_judging, judge, judge_except, profile, race, reference_as_candidate

__all__ = ["check", "early_judging", "judge", "judge_except", "profile", "race", "reference_as_candidate"]
