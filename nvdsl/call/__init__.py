"""Where tracing meets running: `jit`, its guards, and the way from a call to a launch."""
