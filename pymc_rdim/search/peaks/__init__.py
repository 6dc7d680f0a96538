"""The searchers that climb: each adds peaks to a survey."""
