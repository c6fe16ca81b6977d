"""What proxies and agents must compute alike from a prompt: its text, and its blocks' keys."""
