"""Read files into DataFrames of raw values, and write DataFrames to files."""
