"""What the step and the driver share: a model with its envelope, hints, and stored runs."""
