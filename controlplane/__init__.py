"""What proxies, agents and monitors share: workers, the registry, health checks and feeds.

Imports run one way: `dashboard`; `monitor` and `overview`; `registry` and `kv_events`; `store`,
`health`, `feeds` and `detection`; `net` and `tokens`; and last the loose files.
"""
