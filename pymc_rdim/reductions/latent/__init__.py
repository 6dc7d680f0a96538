"""A nearly Gaussian latent field, integrated out as a whole."""
