"""Routing for a model that has latency targets. Read the modules in this order:

- `scheduler` decides when a request is sent, or refused.
- `planner` decides where it would go now: the rank that prefills it, and the rank that decodes it.
- `batches` follows what each rank is prefilling and decoding, and how much more it can take.
- `costs` learns how long a rank's steps and prefills take, by the least squares of `fits`.
- `answers` learns how long answers are.
- `tuning` has the constants, each with its reason.
"""
