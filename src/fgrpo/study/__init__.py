"""Studies: arms and seeds from one starting model, and what they come to."""
