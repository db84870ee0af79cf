"""What `mstore.transformers` is made of."""
