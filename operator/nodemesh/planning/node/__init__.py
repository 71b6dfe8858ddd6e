"""One node's enrollment, and its progress in applying its view."""
