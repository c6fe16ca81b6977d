"""The planner's constants, each with its reason.

Most are shares, or multiples of the start-up time. After changing one, run
`python -m benchmarks.autoscale replay`, which tries them on whole days.
"""

# Samples (planner.py)

# A jump in demand shows after one sample. More often would add noise, and little else.
SAMPLE_SECONDS = 5.0
# The lengths of requests are averaged over about this many, which is good to a few percent.
MIX_REQUESTS = 500.0
# The length of their answers is known once this share of them has ended.
ENDED_SHARE = 0.5
# The rate that a reason gives, and the share refused, are averaged over this long.
RECENT_SECONDS = 20.0
# Below this many requests a second there is said to be no traffic.
SILENT_RATE = 1 / 600
# Until a start-up has been observed. Real engines take minutes to load a model.
ASSUMED_STARTUP = 180.0
MAX_STARTUP = 1800.0  # No forecast reaches further.

# The forecast (forecast.py)

# In DRIFT_SECONDS a rate drifts by chance by this share of itself, and its trend turns by this.
DRIFT = 0.05
TURN = 0.3
DRIFT_SECONDS = 600.0
# A trend is expected to last for about this long.
TREND_SECONDS = 300.0
# A sample this many standard deviations from the forecast is a jump. So is a run of smaller misses
# to one side, whose mean has this weight for the latest, and is as unlikely.
JUMP = 4.0
BIAS_WEIGHT = 0.25

# Headroom (capacity.py, planner.py)

# A pool is sized to refuse this share of a steady rate, by the chance of arrivals.
CHANCE_REFUSALS = 0.015
# It is never planned to be fuller or emptier than this, whatever the formula says.
MIN_UTILIZATION, MAX_UTILIZATION = 0.25, 0.99
# What no forecast foresees is met with a margin. That grows while more than this share of requests
# is refused, and shrinks while fewer are. With the few that are late, 95% are then good.
REFUSAL_BUDGET = 0.025
# Refusing all requests for this long would add 100% to the margin. So a burst is remembered for
# hours, and the budget is kept over a day.
MARGIN_SECONDS = 1000.0
MAX_MARGIN = 1.0
# Budget that went unused is saved for this long, so that one surprise in a calm day costs nothing.
SAVED_SECONDS = 14_400.0

# Correcting the costs (planner.py, loads.py)

# Once the rate and the pools have stayed put for as long as an answer takes, refusals are counted
# for at least this long and over this many requests, and then compared with the costs.
STEADY_SECONDS = 20.0
STEADY_REQUESTS = 50
MAX_SETTLING = 120.0  # Without an ITL target, nothing may say how long an answer takes.
# They disagree if they are this share of requests apart, and so many standard deviations more.
DISAGREEMENT = 0.04
DISAGREEMENT_DEVIATIONS = 2.0
MIN_CORRECTION, MAX_CORRECTION = 0.5, 4.0
# Spare workers refuse nothing, so they can never show that a correction is too high. It fades.
CORRECTION_SECONDS = 3600.0
# A pool whose costs are not known grows by its refusals, if one sample has at least this many.
FEW_REFUSALS = 10

# The count (pools.py)

MAX_WORKERS = 10_000  # More than one cluster holds.
# A worker is spare only if the others could take this much more, on top of a rate that is so many
# standard deviations above the forecast.
SLACK = 0.03
DOUBT_DEVIATIONS = 1.5
# It is kept for this share of the time that starting it again would take, and at least so long.
HOLD_STARTUPS = 0.5
MIN_HOLD = 30.0
# A worker that is still starting is given up after the shortest hold, if the need falls this far.
CANCEL_SLACK = 0.2
# If a worker is wanted back within this many holds, the shortest hold doubles, up to a limit. That
# fades in turn, over as many holds as the last constant says.
REGRET_HOLDS = 2.0
MAX_PATIENCE = 8.0
PATIENCE_HOLDS = 20.0
