"""The one scorer: a finding, or any mask, against the truth."""
