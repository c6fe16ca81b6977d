"""The bridge, which makes a LightLLM prefill or decode worker look like any other to a proxy.

Such a worker takes no requests over HTTP. It dials its master on a websocket and exchanges pickles.
So its agent acts as that master (`master.py`), and serves OpenAI's routes in the worker's place
(`routes.py`). A proxy sends a request to a prefill bridge and a decode bridge at once. Each runs
its leg (`legs.py`), and the two meet in a room on the prefill agent (`rooms.py`).

Pickles go no further than this package and its loopback sockets. `docs/lightllm.md` has the flow.
"""
