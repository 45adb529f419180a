"""`scaled_gemm` and `grouped_gemm`: their arguments (api), tilings, groups and kernel."""
