"""This package turns a config and a folder into a run, and trains, evaluates, exports, sweeps or plans it."""
