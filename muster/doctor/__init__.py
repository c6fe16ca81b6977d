"""`muster doctor`: finds out what works on each worker of a running cluster.

A route is what one request needs: a pair, or one worker that answers alone. The cluster's proxies
choose routes themselves, so the doctor runs a proxy of its own for each, which knows only that
route's workers. Everything that it checks is thus done by the product's own code.

1. `survey` reads the store, and asks the cluster's proxies what they use.
2. `rounds` has workers that can answer alone do so first. Then `pairs` puts each in one pair, and
   gives the two ends of a pair that failed other partners.
3. `examination` makes the checks on one route, with `hand_offs`, `caches` and `resumes`. They send
   the stories of `prompts` through a `private_proxy`.
4. `verdicts` compares the routes' answers, and works out which worker each fault belongs to.
5. `report` has the result, with the `fixes` for each worker's engine.
"""
