"""Training several small runs as one."""
