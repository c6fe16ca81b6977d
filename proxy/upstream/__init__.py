"""Connections to workers, and the responses that come back over them.

`WorkerPools` has a `ConnectionPool` for each worker. A `Connection` from it carries one `Exchange`,
a request and its response, at a time. An exchange ends with the response, or with a `WorkerFault`
that says how the worker failed. One sweep enforces the deadlines of all exchanges.

The pools are our own, on `controlplane/net/connection.py`, because httpx costs some 30 times more
CPU for each request.
"""
