"""GGUF files: finding them, their headers, and what their metadata says of the model and its tokenizer."""
