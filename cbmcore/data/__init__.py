"""One dataset type, one file per source, and the image and feature caches."""
