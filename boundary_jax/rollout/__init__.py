"""This package runs search episodes against an engine and a retriever, and collects them into groups."""
