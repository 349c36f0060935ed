"""The boundary between the judge and the processes that run modules: shared memory, messages and limits."""
