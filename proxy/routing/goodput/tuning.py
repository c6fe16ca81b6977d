"""The constants of routing by targets, each with its reason.

All are ratios or counts, so that they hold for any model, GPU and time scale. The few in seconds
only bound the proxy's own work. After changing one, run `python -m benchmarks.goodput simulate`,
which tries them on several kinds of traffic.
"""

# Targets (planner.py, batches.py)

# Without a TTFT target, whatever is a share of that is a share of this many ITL targets.
ITLS_PER_TTFT = 40.0
# A rank is filled until its steps take this share of the ITL target. The rest is for answers that
# grow more than expected, and for requests that two replicas admit at the same moment.
STEP_SHARE = 0.9
# Its KV pool is filled this far, for the same reasons. An overflow costs a prefill.
POOL_SHARE = 0.92
# If a rank cannot meet the ITL target even with one stream, refusing requests would not help. It is
# then filled until its steps take this many times their least.
MIN_STEP_RATIO = 1.25
# A prefill may hold streams up only as far as they would recover even if they were among this
# share of the answers that end soonest.
EARLY_ENDINGS = 0.1
# A rank is sent prefills this many of its shortest ones ahead, so that it can batch them...
LEAD_PREFILLS = 8.0
# ...each of which counts as at least this share of its time alone, whatever the fit says...
MIN_WORK_SHARE = 1 / 16
# ...and at most this share of the TTFT target ahead, since what is sent can no longer be reordered.
MAX_LEAD_SHARE = 0.125
# No new conversation begins while a running one's turn has waited this share of the TTFT target.
TURN_WAIT_SHARE = 0.1

# The cost of a rank (planner.py)

# A decode goes to another rank than packing would choose, if the prefills there would take up more
# than this share of the TTFT target.
MAX_DECODE_WAIT = 0.6
# A prefill beside streams counts this many times more, so that it goes to a rank without any unless
# it would wait there for longer than that.
BORROW_PENALTY = 2.0
# A rank of any role costs this many times more, only to lose a tie with one that cannot decode.
ANY_ROLE_PENALTY = 1.001
# Streams are taken to gain at least this much slack in a second, so that a wait for it is finite.
MIN_SLACK_GAIN = 0.1
# A request that would decode where it prefills counts this many of that rank's steps. That spreads
# requests that are otherwise alike, and is too little to outweigh a cache hit.
STEPS_WEIGHED = 8.0
# Among decode ranks, having the whole prompt cached outweighs this much fullness.
CACHED_FULLNESS = 0.25

# What is not yet known (costs.py, batches.py, scheduler.py)

# A replica sends a rank this many prefills at once, until some have ended in time.
FIRST_WINDOW = 2
# Until a first step has been timed, a rank is given this many streams. That lasts only for a
# moment, and the other requests wait.
COLD_STREAMS = 4
# A request first waits for room that is sure. After this share of its time it also takes room that
# is merely likely, since only trying would show.
CAUTIOUS_SHARE = 0.4
# It does so after this many reviews at the latest, which are enough for several samples.
CAUTIOUS_REVIEWS = 10
# A sample of a rank's steps spans at least this many, so that the jitter of one token is little.
SAMPLE_STEPS = 8
# A fit takes every sample until it has this many, and from then on one for each review.
EAGER_SAMPLES = 16
# Once it has this many, and while they agree with it, it takes one only every so many seconds.
SETTLED_SAMPLES = 64
REST_SECONDS = 0.5
# A rank's fits are stale if it has been idle while another rank has had this many samples.
STALE_SAMPLES = 32
# Ranks that lack samples borrow another's fits once in this many reviews.
REVIEWS_PER_LOAN = 4
# A rank's throughput is known after this many prefills. Each keeps this share of the earlier ones'
# weight, so that some 200 make the average, which is then good to a few percent.
FEW_PREFILLS = 3
THROUGHPUT_KEPT = 0.995
# Its own fit is trusted for a full batch once it has run this share of the fullest rank's streams.
TRIED_SHARE = 0.5
# Streams are looked at every this many ITL targets, or without one this often in a TTFT target.
REVIEW_STEPS = 2.0
REVIEWS_PER_TTFT = 20.0
# While requests wait, passes are at least this share of that apart: half a step, since an engine
# takes new work only between steps. The bounds, in seconds, are for what a pass costs and saves.
PASS_SHARE = 0.25
MIN_PASS_GAP, MAX_PASS_GAP = 0.004, 0.02
# With many streams a review is done less often, so that it takes a few percent of a core at most.
REVIEW_SECONDS_PER_STREAM = 5e-5
MIN_REVIEW_PERIOD = 0.012

# An engine's own limits (batches.py)

# A stream whose first token is late by this share of the TTFT target, while others flow, is taken
# to be waiting for a place in the engine's batch.
WAITING_SHARE = 0.15
# One that is late by this many TTFT targets is taken to be lost instead.
WAITING_TTFTS = 4.0

# Answers (answers.py)

# This many recent answers give usable percentiles, and follow a change within seconds.
ANSWERS_KEPT = 128
# Until a few have ended, answers are taken to have at least a sentence or two.
ASSUMED_LENGTH = 32.0
# First tokens come later than forecast, by chance. A request waits for so much less that only this
# share would miss its target by that...
LATE_BEGINNINGS = 0.05
# ...but it may still wait for at least this share of the time that it has to spare.
MIN_WAIT_SHARE = 0.4

# Batch work (scheduler.py, planner.py)

# It fills a rank this far, so that the swings of interactive traffic find room.
FLEX_FULLNESS = 0.75
# It leaves this many ranks alone for each one that interactive prefills keep busy.
FLEX_RESERVE = 2.0
# While they keep less than this share of a rank busy, a rank that also decodes can do them.
LIGHT_PREFILLS = 0.25
# That is measured over this many TTFT targets.
INTERACTIVE_WINDOW = 4.0
# It is preempted once an interactive request has waited this share of the TTFT target, and again
# after half of that, when the effect has shown.
PREEMPT_SHARE = 0.2
# A request is preempted at most this often, so that it ends at last.
MAX_PREEMPTIONS = 3
