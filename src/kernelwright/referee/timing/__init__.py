"""Timing a candidate against its baselines."""
