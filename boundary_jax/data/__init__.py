"""This package reads datasets of questions, and corpora of passages."""
