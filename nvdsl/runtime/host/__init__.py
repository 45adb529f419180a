"""The host function: its steps, its arguments and its limits."""
