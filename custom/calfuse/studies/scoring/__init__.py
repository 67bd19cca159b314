"""Findings against the truth, and fitting the rule for scans."""
