"""Image inputs: decoding each file format, preprocessing, and finding near copies."""
