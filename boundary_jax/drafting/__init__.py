"""This package has a language model write training questions from documents, and checks them."""
