"""The transitions, as pure functions."""
