"""Drives, the layers above them, and storage servers."""
