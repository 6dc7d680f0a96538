"""Calls to the user's code: remembered results, executors and checkpoints."""
