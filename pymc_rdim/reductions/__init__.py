"""Ways to make a posterior smaller or cheaper, and to lift its envelope to the whole."""
