"""The tracer: run-time values, Python's control flow over them, arrays and fragments."""
