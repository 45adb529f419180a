"""`pack_int4` and `int4_gemm`: the packed form, the arguments (api), the tilings and the kernel."""
