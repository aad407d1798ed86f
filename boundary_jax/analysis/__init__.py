"""This package turns run folders into DataFrames, plots and a report, without JAX. The notebooks build on it."""
