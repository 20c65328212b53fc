"""The runner's side of LoRA: which modules take adapters, and putting both halves of one into a slot."""
