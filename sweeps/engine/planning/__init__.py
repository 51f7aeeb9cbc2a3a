"""From a study and the flags to jobs."""
