"""Reads LoRA adapters, in every layout that docs/lora.md lists, into one form."""
