"""The public HTTP/1.1 server.

`server.py` accepts connections and holds the limits that they share. Each connection is a
`ClientConnection` in `client.py`, which feeds its bytes to `parser.py`. When a request's head has
come, the server asks its `App` whether to admit it, so a wrong key or a full replica costs no body.
The body is charged to the request's `Account` as it arrives. Then one task runs `App.handle` with a
`Reply`, and that task is cancelled if the client leaves. Until a request of its own is admitted, a
connection counts only against `waiting_room.py`, where it can be dismissed to make space.

Deadlines have no timers. One sweep visits every connection twice a second, enforces its deadlines,
and pings the streams that are quiet.

This is an asyncio protocol on httptools and not an ASGI server, for two measured reasons: a request
costs about half the CPU, and a worker's bytes reach the client's socket without waking a task.
"""
