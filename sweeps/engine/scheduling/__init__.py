"""What to run next. Nothing here knows of Ray."""
