"""Interrupts' masks, and their bans in irqbalance."""
