"""The two transitions, as pure functions."""
