"""This package holds the decoder and its sharding, and reads and writes Hugging Face folders."""
