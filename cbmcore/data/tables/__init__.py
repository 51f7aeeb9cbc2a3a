"""Reading a user's table, with its description, as a dataset."""
