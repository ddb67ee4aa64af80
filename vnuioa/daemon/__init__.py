"""The loop that reads the host, plans and acts, and the state that it publishes."""
