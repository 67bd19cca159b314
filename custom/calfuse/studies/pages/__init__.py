"""The viewer, and the sections and sentences on whole scans."""
