"""Carrying out the planner's advice: starting workers, and draining and stopping them."""
