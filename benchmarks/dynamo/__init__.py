"""NVIDIA Dynamo's router as a contestant: its own decisions, carried out by a forwarding shim."""
