"""`gemm`: its arguments (api), the choice of a configuration (model), and its kernels."""
