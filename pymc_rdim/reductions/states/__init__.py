"""Discrete states, summed out."""
