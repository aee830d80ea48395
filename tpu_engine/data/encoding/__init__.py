"""A sample becomes one example's tokens, for plain text, chats, images and encoder-decoder models."""
