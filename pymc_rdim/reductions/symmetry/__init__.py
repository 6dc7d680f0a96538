"""Exchangeable labels and phases, fitted in one labelling and one turn."""
