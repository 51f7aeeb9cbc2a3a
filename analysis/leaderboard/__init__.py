"""The benchmark's scores, the shipped ones that a user's are set beside, and the tables and plot that show them."""
