"""Run-time numbers and arrays, and the operations on them."""
