"""Settings become a fixed list of jobs, with their cost. Nothing here writes to a run folder."""
