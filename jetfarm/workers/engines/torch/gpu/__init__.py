"""The torch engine on a CUDA card. Only `kernels` imports Triton, and nothing imports that until it is needed."""
