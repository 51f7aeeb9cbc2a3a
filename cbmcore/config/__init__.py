"""Config sections, search ranges, registries, and the errors that users see."""
