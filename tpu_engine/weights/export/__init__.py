"""The export stage, which writes a trained model as Hugging Face files and reads it back."""
