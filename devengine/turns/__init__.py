"""An agent's turns: the simulated model reasons and calls tools, and parsers cut up what it writes.

The two halves meet only in the output's text, as they do in a real engine. `task` reads from a
request what the model is to write, and `script` chooses each token of that from the tokens so far,
whether they were generated or came with the prompt. `parsers` see only what is generated. That is
why a continued turn is always written rightly, and yet can be reported wrongly.
"""
