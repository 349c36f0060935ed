"""A small recurrence in one kernel, with its state in registers."""
