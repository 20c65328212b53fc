"""The runner's side of LoRA: which modules take adapters, and loading and seating both halves of one."""
