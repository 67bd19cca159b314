"""Temperature, deferral, unfamiliar inputs and ensembles. All are fitted on validation data alone."""
