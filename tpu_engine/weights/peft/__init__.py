"""LoRA adapters in PEFT's files: reading, writing and merging them."""
