"""Each manager carries out one kind of action: it journals first, and reads the result back."""
