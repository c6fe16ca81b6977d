"""Routing for a model that has latency targets. Read the modules in this order:

- `scheduler` decides when a request is sent, or refused.
- `planner` decides where it would go now: the rank that prefills it, and the rank that decodes it.
- `spare` keeps batch work to the capacity that is left, and preempts it.
- `batches` follows each rank's `legs`, and says how much more the rank can take. `ceiling` finds
  the engine's own limit on that.
- `costs` learns how long a rank's steps and prefills take, by the least squares of `fits`. `steps`
  takes the samples of the steps.
- `answers` learns how long answers are, and how late they begin.
- `demand` counts what is asked of the model, for the planner of the cluster's size.
- `tuning` has the constants, each with its reason.
"""
