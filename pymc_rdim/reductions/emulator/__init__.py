"""A population's calls to the user's code, replaced by polynomials."""
