"""A model's tokenizer and chat template, and the files that they come from."""
