"""A density whose draws are thinned by a surrogate of a costly posterior."""
