"""Convert DataFrames of raw values to typed datasets, split them, and define the privacy policy."""
