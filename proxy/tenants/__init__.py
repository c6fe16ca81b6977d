"""Whose request it is, what that tenant may do, and what it has used."""
