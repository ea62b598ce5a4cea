"""``Loss``, ``Compose``, ``Estimator`` and ``Update``. The public names import from ``rlloss`` itself."""
