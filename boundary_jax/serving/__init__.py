"""This package serves an agent over HTTP."""
