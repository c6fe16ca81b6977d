"""How many workers each model needs. Read the modules in this order:

- `plan` is the advice, as the monitor's leader serves it.
- `sampler` makes a sample of a model's traffic from what the proxies tell.
- `planner` takes one step for one model: from its memory and a sample to the advice.
- `forecast` follows a rate, and says what it will be when a new worker could be ready.
- `capacity` says how many workers that rate needs, from the costs that the proxies have learned.
- `loads` shares that rate out among the roles, and checks the costs against refusals.
- `pools` turns a role's need into a count that stays put.
- `reasons` puts that into words, and `tuning` has the constants, each with its reason.

Only `plan` does I/O, and none has a clock. `monitor/planning.py` runs them.
"""
