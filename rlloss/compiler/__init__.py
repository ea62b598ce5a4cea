"""Record the operators of a function of a batch, and run them again without its Python."""
