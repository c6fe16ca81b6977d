"""URLs, listeners and HTTP connections."""
