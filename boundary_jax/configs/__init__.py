"""Each method has one config, which is a few lines over `base`."""
