"""Measures algorithms, fusion choices and schedules, and remembers the winners."""
