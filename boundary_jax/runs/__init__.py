"""A run is a config resolved once, a folder, and what can be done with it: train, evaluate, export, sweep, plan."""
