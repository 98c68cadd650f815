"""The torch engine on a GPU, beside transformers and vLLM. docs/gpu.md gives the method."""
