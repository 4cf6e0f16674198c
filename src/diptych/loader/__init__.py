"""Finds, checks and reads checkpoints and LoRA files, and writes quantized checkpoints."""
