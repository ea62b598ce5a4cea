"""One module a family. Its CASES maps a name to a function that builds ``(loss or estimator, batch)``."""
