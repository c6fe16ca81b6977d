"""Decides which workers serve a request. Nothing here does I/O, and the caller supplies the clock.

Read the modules in this order:

- `router` holds one replica's state, and hands each request to its model's `model_router`.
- `catalog` knows the models' names and adapters.
- `ranks` describes what a request is routed to, and `candidates` says which ranks may take it.
  `lengths` says which of them have room for it.
- `policies` and `predictive` choose among those. `scheduler` decides when the request is sent.
- `goodput` does both instead for a model that has latency targets.
- `request_queue` orders the requests that wait, by tier and by the tenants' shares of `fairness`.
  `admission` refuses those that would wait too long, with the help of `lateness`.
- `prefix_index` and `prefill_speed` estimate what is cached where, and how long a prefill takes.
  The index keeps its keys in `key_set`, and finds their holders through `landmarks`.
  `recent_work` forecasts what a rank will be given next.
- `bookings` counts the load, `sharing` exchanges it with other replicas, and `breakers` keeps
  requests away from workers that fail. With targets, `tracked_legs` passes the load to `goodput`.
- `tuning` has the constants of the scheduler and its estimates, each with its reason.
"""
