"""Sums of log-density terms, rewritten to be cheaper."""
