"""Rearranging and quantising tensors."""

__all__: list[str] = []
