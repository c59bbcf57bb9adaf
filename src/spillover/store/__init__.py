"""The run folder: its format, its cache of finished work, and the record of a study (no torch)."""
