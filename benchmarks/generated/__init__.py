"""Problems without end: a seed gives a model whose posterior and evidence are known exactly."""
