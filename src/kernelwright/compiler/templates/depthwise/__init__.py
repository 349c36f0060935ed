"""Convolutions in which each output reads one channel."""
