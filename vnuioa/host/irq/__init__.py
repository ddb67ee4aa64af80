"""Interrupts, their masks, and irqbalance."""
