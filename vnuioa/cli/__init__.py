"""The `vnuioa` command."""
