"""Stores whose addresses come from data, and may repeat."""
