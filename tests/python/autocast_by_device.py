"""A pytest plugin for torch 2.3. transformers 5.0 allows that release, but its rotary embeddings make a later call."""

import torch

torch.is_autocast_enabled = lambda device_type=None: torch.is_autocast_cpu_enabled()
