"""A file for each short algorithm, and a folder for each family. The public names import from ``rlloss`` itself."""
