"""`softmax`, `rms_norm` and `gemm_layernorm`: their arguments (api), and their kernels."""
