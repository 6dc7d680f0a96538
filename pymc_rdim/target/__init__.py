"""From a PyMC model to a flat, batched log density."""
