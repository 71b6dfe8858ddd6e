"""Container images: pulling them in the background, and collecting the unused."""
