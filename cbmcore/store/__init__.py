"""The results format with its reader and writer, and the one writer of all other output. None of it imports torch."""
