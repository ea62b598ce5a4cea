"""Updates that are more than a gradient step."""
