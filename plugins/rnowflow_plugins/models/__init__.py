"""The built-in model family: loading weights and tokenizers, and chat formats."""
