"""From a posterior to an envelope and its constant. Nothing here knows PyMC."""
