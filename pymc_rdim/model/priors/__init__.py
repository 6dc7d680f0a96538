"""What a variable's prior is, and where it puts its mass."""
