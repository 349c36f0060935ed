"""The probes that a candidate must pass."""
