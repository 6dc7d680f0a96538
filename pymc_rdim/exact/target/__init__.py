"""What a chain samples: a posterior on flat vectors, and what is known of it beforehand."""
