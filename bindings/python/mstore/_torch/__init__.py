"""What `mstore.torch` is made of."""
