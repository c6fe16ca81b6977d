"""The life of a request. `dispatcher.py` is the place to start reading."""
