"""A path becomes labelled 8-bit images; crafted sets go out and come back in."""
