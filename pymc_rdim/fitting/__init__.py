"""From a log density to an envelope and its constant. Nothing here knows PyMC."""
