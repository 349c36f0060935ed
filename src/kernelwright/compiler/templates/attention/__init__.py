"""Two chained GEMMs with a function of each score between them, as in flash attention."""
