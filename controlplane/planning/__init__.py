"""How many workers each model needs."""
