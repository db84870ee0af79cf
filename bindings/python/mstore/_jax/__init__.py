"""What `framework="jax"` is made of."""
