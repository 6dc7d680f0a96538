"""The parts of a `Target`: its terms, the door to the user's code, failures, the gradient."""
