"""Whether a server is alive: the rules, the probes that feed them, and second opinions."""
