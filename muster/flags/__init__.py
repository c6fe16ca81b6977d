"""The commands' flags, each with its `MUSTER_` environment variable."""
