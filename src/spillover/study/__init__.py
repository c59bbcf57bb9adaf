"""A study's settings become jobs, the jobs fill a run folder, and the folder gives the report."""
