"""An engine samples tokens: the embedded one in JAX, or SGLang servers."""
