"""A PyMC model as a flat posterior: terms, priors, structure, envelopes and moves."""
