"""Continues a broken stream on another worker, so that the client sees one stream.

While a stream runs, its transcript keeps the text, and the token ids if the engine tells them. When
the stream breaks:

1. `safety` decides whether it can be continued at all, since an error is better than a wrong
   answer. If a parser or a grammar was at work, or the chat has images, `turns` takes over.
2. `authority` gets the prompt's token ids from the engine, or checks ours against it. `output`
   adds those of what the client has: the engine's, or else the text's in the engine's vocabulary.
3. `continuation` makes a request whose prompt is the original prompt plus that output, with the
   token limit reduced to match. It is placed like any other try, and keeps the request's place in
   the queue.
4. `translation` makes the new worker's chunks look like the old one's: the same id, a chat's shape,
   and the counts of the whole answer. `stops` matches the stop strings, since the new worker cannot
   see one that began before the break.

A `TextResumption` holds these steps together, for as many breaks as the stream has.
"""
