"""Facts about Hopper, types and programs, which need no MLIR."""
