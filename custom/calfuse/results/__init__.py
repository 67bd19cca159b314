"""The rows of every table of results, and keeping them as a run goes."""
