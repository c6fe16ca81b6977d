"""The ways to start and stop a worker."""
