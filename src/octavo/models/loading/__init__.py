"""Finding and reading a model's files: sources, safetensors, GGUF, tokenizers' definitions and fingerprints."""
