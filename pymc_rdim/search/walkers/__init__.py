"""The searchers that move populations, and the one tuner of their local move."""
