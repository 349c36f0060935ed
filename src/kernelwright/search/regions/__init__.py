"""The submodules of a large model in which its time goes: ranked, written out as tasks, and replaced."""
