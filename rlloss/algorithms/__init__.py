"""One ``Compose`` an algorithm. The public names import from ``rlloss`` itself."""
