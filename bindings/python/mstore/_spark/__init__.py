"""What `mstore.spark` is made of."""
