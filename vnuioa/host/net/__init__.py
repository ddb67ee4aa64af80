"""NICs, their counters, and the way from a guest to them."""
