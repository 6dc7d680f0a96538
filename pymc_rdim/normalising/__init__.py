"""The integrals of the priors, which the evidence is divided by."""
