"""A PyTensor graph as a batched function."""
