"""What can be read from a finished run. Nothing here knows PyMC."""
