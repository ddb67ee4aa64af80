"""Nodes, their pages, and who accesses them."""
