"""`conv2d` and `conv2d_transpose`: their arguments (api), their geometry, and their kernels."""
