"""From files to studies, by their headers alone: the patient, the date, and the series to judge."""
