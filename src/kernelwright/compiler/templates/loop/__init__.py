"""A loop over time in one kernel, whose programs each keep a part of the states."""
