"""Learning how a block's envelope and constant should follow the other variables."""
