"""A PyMC model as a posterior on flat vectors."""
