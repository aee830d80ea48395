"""The convert stage, which turns a Hugging Face checkpoint into Orbax arrays."""
