"""Finding a function's source, and rewriting its control flow into calls."""
