"""The page on which people correct and label samples."""
