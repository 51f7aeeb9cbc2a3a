"""Reading a user's own table as a dataset."""
