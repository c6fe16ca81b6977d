"""The constants that shape the scheduler's decisions, each with its reason.

Times are in seconds. Most other values are ratios, so that they hold for any model and any GPU.
After changing one, run `python -m benchmarks.routing simulate`, which tries them at several time
scales, loads and numbers of replicas.
"""

# The queue (scheduler.py, request_queue.py)

# A request is due at its arrival plus this many times its own prefill time. Shorter requests can
# overtake it only if they arrive within that span, so none starves.
PATIENCE = 2.0
# A new request is delayed by this share of its own prefill time if others may want the same rank.
# It is a share, so that a short request loses little.
DISPATCH_DELAY_SHARE = 0.1
# The delay need not be longer than about two trips of a load report between busy replicas.
MAX_DISPATCH_DELAY = 0.01
# A shorter delay is skipped, because no timer is finer.
MIN_DISPATCH_DELAY = 0.001
# Room is left this long for another replica's request. That replica may have decided otherwise, or
# have stalled, and the rank must not stay idle.
MAX_YIELD = 0.05
# While a rank has room that no queued request takes, the queue is reviewed this often. Waiting
# alone can make an idle rank worth a cache miss, and no event announces that.
REVIEW_PERIOD = 0.02
# A pass looks at this many requests from the front of each replica's queue, so that its cost does
# not depend on the length of the queue.
QUEUE_HEAD = 12
# It also looks at this many of the requests that prefer each rank with room, so that a rank does
# not idle while its requests stand further back.
QUEUE_HEAD_PER_RANK = 2
# A refusal's `Retry-After` is at most this, because OpenAI's clients ignore a longer one.
MAX_RETRY_AFTER = 60

# Admission (admission.py, scheduler.py, lateness.py)

# A request must be expected to have its first token within this share of its time. The rest is for
# the errors of that forecast.
TTFT_SHARE = 0.9
# A lane's recent speed is believed once its first request has waited this share of its time.
EVIDENCE_SHARE = 0.25
# A request joins a lane only if at that speed it would leave within this share of its time. The
# speed varies, and a refusal is better at once than after a wait.
QUEUE_SHARE = 0.75
# A running conversation's turn is refused at once only if the forecasts are this many times worse.
# Some agents do not retry a refusal, so it is worth a wait that will probably be in vain.
TURN_ALLOWANCE = 2.0
# Even a rank that is not known to queue is sent no more work than this share of the first token's
# timeout, since a request that is sent can no longer be refused.
MAX_BACKLOG_SHARE = 0.5
# In a full batch an answer may take this many times as long as alone, without having waited.
BATCHED_SLOWDOWN = 4.0
# Only so many slow answers in a row show a queue, and not a mishap.
LATE_IN_A_ROW = 4

# Fair shares (fairness.py)

# An output token is charged as this many prompt tokens, as in the VTC and DLPM papers.
OUTPUT_WEIGHT = 2.0
# A tenant that has had less than its share is owed at most this many mean requests. That evens out
# chance, and is too few to shut the others out when an idle tenant returns.
MAX_REQUESTS_OWED = 32.0
# Without targets, batch work is sent only while a decode rank's KV pool is at most this full. Its
# answers grow, and nothing would make them give way.
FLEX_POOL_SHARE = 0.4
# For each model and tier. Beyond it the lowest levels are forgotten, which are nearly the floor.
MAX_TENANTS = 4096

# Which ranks are compared (ranks.py, policies.py)

# Up to this many candidates, a decision can afford to weigh every one.
MAX_FULL_SCAN = 16
# Of more candidates it weighs this many. If three quarters are busy, nine such samples in ten
# still include an idle one.
SAMPLE_SIZE = 8
# A decode leg needs no idle rank, and the best of this few is enough to even out the load.
DECODE_SAMPLE_SIZE = 3
# Ties go to the rank that has had the fewest turns. A round is as many picks as there are
# candidates. A rank is owed at most this many rounds, so that a new one gets its share from now
# on, and no flood to make up for the past.
MAX_TURNS_OWED = 2.0
# A rank counts as at most this many rounds ahead, so that one that was popular for a while does
# not lose every tie for long afterwards.
MAX_TURNS_AHEAD = 32.0

# The cost of a rank (predictive.py, model_router.py)

# A cache miss delays its own request once, and takes the same time from the requests behind it,
# which then miss in turn. So its time is charged this many times more. Anything from 3 to 20 serves
# on light traffic, but near saturation 3 lets that cascade run away.
MISS_PENALTY = 6.0
# A first leg without targets is charged less, because its cost counts some of those delays itself.
# With less than this, conversations move to save a wait that would soon have passed.
MIN_MISS_PENALTY = 4.0
# Once fewer than this share of the ranks are idle, that penalty grows in inverse proportion, so
# that requests hold on to their caches near saturation.
AMPLE_IDLE_SHARE = 0.5
# On an aggregated worker, a token held for decoding counts as this share of a token to prefill,
# because it costs far less.
DECODE_WEIGHT = 0.25
# A decode leg is booked with this many output tokens at most, which is half way through a typical
# answer. The client's `max_tokens` is mostly a ceiling that is never reached.
EXPECTED_OUTPUT_TOKENS = 128
# Where prompts are mostly cached, a conversation stays where it starts, and its later turns queue
# there. At most this many are charged for, so that a guess at the future does not outweigh the
# present.
MAX_FOLLOW_UPS = 5.0
# By queueing theory the queue that each of them meets grows as utilization / (1 - utilization). The
# utilization is capped, because it is a rough estimate and the formula has no bound.
MAX_UTILIZATION = 0.8
# What a rank was given is remembered for the time of this many average prefills. Counting in
# prefills and not in seconds suits any model. From 10 to 24 makes little difference.
RECENT_PREFILLS = 12.0
# The wait that a prefill causes to the turns that arrive behind it counts by this share, because
# those with little to lose go to another rank.
BLOCKING_WEIGHT = 0.5
# Each request has this weight in the average request, which so follows the cluster's last thirty.
TRAFFIC_WEIGHT = 0.03
# With many replicas each request stands for many. This cap keeps at least eight in the average.
MAX_TRAFFIC_WEIGHT = 0.125
# A rank that has been passed over for this many rounds is tried again, in case it has sped up.
STALE_ROUNDS = 20.0

# Hot prefixes (predictive.py)

# A prefix is hot once this many prompts have branched off it. Fewer are cheaper to keep on one
# rank than to copy the prefix for.
HOT_BRANCHES = 20
# Most branch points are seen only once, so beyond this many the ones that are not hot are dropped.
MAX_BRANCH_POINTS = 4096
# Only this many hot prefixes are kept, because a prompt is compared with each of them.
MAX_HOT_PREFIXES = 64
# A rank that is this many rounds behind is given a prompt with a hot prefix. This is one more than
# it can be owed, so it gets at least half of its share of such prompts.
NEGLECTED_ROUNDS = MAX_TURNS_OWED + 1
# A conversation that moves with a hot prefix loses the cache of its own history. So it moves only
# while that history is at most this share of the prefix.
MAX_PRIVATE_SHARE = 0.25

# Prefill speed (prefill_speed.py)

# This speed is assumed until a prefill has been timed. It is the same for all, so it favours none.
ASSUMED_SECONDS_PER_TOKEN = 1e-4
# The worst case for a rank that has not been timed is this, which is the speed of a CPU.
SLOWEST_SECONDS_PER_TOKEN = 0.01
# Even a short prefill may take this long there, since an engine's first requests warm it up.
MIN_UNTIMED_GRACE = 5.0
# The worst case for a rank that has been timed is this many times its mean, because attention
# makes each token of a very long prompt that much dearer.
SLOWEST_SLOWDOWN = 10.0
# A difference shorter than this is ignored, because it may be the network's or our own.
TIMING_NOISE = 0.015
# Speeds within this ratio count as equal, because equal hardware measures this far apart on
# different prompts.
SAME_SPEED = 1.25
# A sample from an idle rank has this weight in the means. It is high, because such a request shows
# the speed by itself.
IDLE_WEIGHT = 0.2
# A sample from a busy rank has less, because a batch finishes all at once and needs averaging.
BUSY_WEIGHT = 0.04
# The best times seen grow by this factor with each request that found the rank idle, so that a
# lucky one is forgotten. A request that may have queued says nothing about the best case.
BEST_CREEP = 1.02
# A request that takes this many times its estimate for an idle rank must have queued. The estimate
# is the larger of a fixed cost and a cost for its tokens, and their sum is at most twice that.
QUEUED_SLOWDOWN = 2.5
# A rank is sent this many times the fixed cost that batching saves a request, ahead of time. A
# batch of that size spends only 12% of its time on the fixed cost.
BATCH_GAIN = 8.0
# Up to this ratio of a request's time alone to its time under load, what looks like batching is
# noise in the timing.
NO_BATCHING = 1.05
# A rank is sent work at least this far ahead, because timers and load feeds cannot act faster.
MIN_LEAD = 0.005

# A rank that has served a session is taken to hold this share of what it is not known to hold of
# the session's next prompt. Agents' turns mostly hit more than that. It is less than all, so that
# a rank which has seen nearly the same text is preferred to one that has only seen the name.
SESSION_HIT_SHARE = 0.75
