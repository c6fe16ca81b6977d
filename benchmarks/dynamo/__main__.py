"""One replica: python -m benchmarks.dynamo SITE_PACKAGES PLAN_AS_JSON."""

import site
import sys

import msgspec
import uvloop

from benchmarks.dynamo.plan import Plan
from benchmarks.dynamo.pool import Pool
from benchmarks.dynamo.shim import Shim
from devengine.server import listen


async def serve(packages: str, plan: Plan):
    site.addsitedir(packages)  # After ours, so that it adds Dynamo and replaces nothing.
    from dynamo._core import SelectionService

    pools = {role: Pool(each, plan.limits, SelectionService) for role, each in plan.pools.items()}
    for pool in pools.values():
        await pool.register()
    shim = Shim(pools)
    await shim.hear_every_worker()
    await (await listen(shim.handle, "127.0.0.1", plan.port)).serve_forever()


uvloop.run(serve(sys.argv[1], msgspec.json.decode(sys.argv[2], type=Plan)))
