"""The tool for whole studies, built on the bundle. Only the commands import it."""
