"""Goodput: the requests that meet both latency targets, by load, layout and router."""
