"""Student-t densities, and mixtures of them."""
