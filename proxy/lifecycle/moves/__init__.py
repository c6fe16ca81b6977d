"""Moves requests off a worker that has to leave by a deadline, without ever risking one.

The worker is sound, so a request might still finish where it is. A move therefore makes before it
breaks: the old leg stays open until the new one has proved itself, and goes on if that fails.

1. `deadlines` learns of the drain, and looks at the worker's requests several times a second.
2. `schedule` says which of them must start to move now.
3. `move` runs the rest of the request elsewhere, as a resume or a retry would, but on copies.
4. Meanwhile `standby` keeps what the old leg sends, and `gate` what the new one does. The client
   gets one or the other.
"""
