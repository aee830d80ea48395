"""The tensors in safetensors and PyTorch files, and how they are shared out among such files."""
