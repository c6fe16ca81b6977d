"""The process: its settings, its listeners, discovery, and the wiring of all other parts."""
