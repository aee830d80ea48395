"""Weights on their way in and out: safetensors, Orbax and PEFT."""
