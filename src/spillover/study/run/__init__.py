"""Jobs fill the store: prepare, check, craft, score, explain, record."""
