"""This package searches a corpus: by BM25, by dense vectors, over HTTP, or with a user's tool."""
