"""Every stored format, with its version."""
