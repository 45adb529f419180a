"""The `nvdsl` command."""
