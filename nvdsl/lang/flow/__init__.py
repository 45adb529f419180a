"""Python's branches, loops, calls and state, over run-time values."""
