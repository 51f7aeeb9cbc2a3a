"""Small tools that know nothing of concepts or models."""
