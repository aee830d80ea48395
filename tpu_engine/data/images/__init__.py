"""Images are found in rows and messages, decoded, cut into patches, stored and laid out in batches."""
