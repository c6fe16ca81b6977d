"""What the front ends share that put their requests to the workers as chats.

`values` reads a client's JSON, `conversation` builds the chat's messages, and `request` the rest of
its body. `turn` reads the answer back as reasoning, text and calls, for a front end's writer.
"""
