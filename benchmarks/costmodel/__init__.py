"""Holds the devengine's model of batching against real vLLM and against Dynamo's simulator."""
