"""Moving pages, and what must be done before they can move."""
