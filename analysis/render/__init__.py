"""Tables as text, and the look of the plots."""
