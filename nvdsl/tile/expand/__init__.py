"""The instructions for each tile op, written with the public wrappers."""
