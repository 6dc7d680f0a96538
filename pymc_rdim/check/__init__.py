"""A second opinion on a finished chain. It sees π and the draws, and nothing of the fit."""
