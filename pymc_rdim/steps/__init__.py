"""The step methods: adapters between PyMC and the chains."""
