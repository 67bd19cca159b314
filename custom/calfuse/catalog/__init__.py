"""From files to studies, by their headers alone: who and when each shows, its series to judge, and its masks."""
