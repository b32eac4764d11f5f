"""Between text and tokens: tokenizers, chat templates, stop tokens and streaming."""
