"""What `setup` installs, and its proof that placement works."""
