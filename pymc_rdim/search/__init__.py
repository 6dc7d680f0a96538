"""Finding where a posterior's mass is."""
