"""Finding, reading, labelling, splitting and augmenting images. Nothing here knows a model."""
