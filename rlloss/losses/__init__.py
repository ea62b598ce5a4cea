"""``Loss``, ``Context``, ``Compose`` and the terms. The public names import from ``rlloss`` itself."""
