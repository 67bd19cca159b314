"""From files to a `Scan`: formats, studies and series, masks, and preprocessing."""
