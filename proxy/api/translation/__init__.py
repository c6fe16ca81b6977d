"""What the front ends share that put their requests to the workers as chats.

`values` reads a client's JSON, `conversation` builds the chat's messages, and `request` the rest of
its body. `chat_answer` decodes what the worker sends back, and `turn` orders that into reasoning,
text and calls for a front end's writer. `overflow` recognizes a request that is too long.
"""
