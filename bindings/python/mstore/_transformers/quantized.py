"""Models that torchao's `quantize_` has changed in place, which leaves no word of it in their configuration."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from mstore._errors import ArgumentError
from mstore._torch.attach import view_of
from mstore._transformers.structure import plain_modules


def is_of_torchao(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def describe_in_place(model: Any, tensors: Mapping[str, Any], config: Any) -> None:
    """Makes `config` what transformers would have, had it quantised the model. `tensors` is the plain state dict."""
    # quantize_ parts a head from the embeddings that it was tied to.
    ties = [pair for pair in model.all_tied_weights_keys.items() if all(name in tensors for name in pair)]
    if any(view_of(tensors[alias]) != view_of(tensors[source]) for alias, source in ties):
        _untie(model, config)
    if isinstance(getattr(config, "quantization_config", None), transformers.TorchAoConfig):
        return
    quantized = {name: tensor for name, tensor in tensors.items() if is_of_torchao(tensor)}
    fitting = [_methods(tensor) for tensor in quantized.values()]
    method = next((one for one in fitting[0] if all(one in others for others in fitting)), None)
    if method is None:
        kinds = " and ".join(sorted({type(tensor).__name__ for tensor in quantized.values()}))
        raise ArgumentError(
            f"mstore cannot tell how torchao made this model's {kinds} weights; "
            "set model.config.quantization_config to a TorchAoConfig of what quantize_ was given"
        )
    modules = plain_modules(model)
    changed = {name.rpartition(".")[0] for name in quantized}
    config.quantization_config = transformers.TorchAoConfig(
        method,
        [path for path, module in modules.items() if isinstance(module, torch.nn.Linear) and path not in changed],
        include_input_output_embeddings=any(isinstance(modules[path], torch.nn.Embedding) for path in changed),
    )


def _untie(model: Any, config: Any) -> None:
    for part in config, config.get_text_config(decoder=True):
        part.tie_word_embeddings = False
    # Some configurations insist on the tie, and some models scale their output by it.
    is_tied_anyway = type(config).from_dict(config.to_dict()).tie_word_embeddings
    if is_tied_anyway or "tie_word_embeddings" in inspect.unwrap(type(model).forward).__code__.co_names:
        raise ArgumentError(
            f"transformers cannot load a {type(model).__name__} whose head is quantised and so parted from the "
            "embeddings; give quantize_ a filter_fn that leaves the head out"
        )


def _methods(tensor: Any) -> list[Any]:
    """torchao's configurations that make such a tensor. transformers goes by the tensor's own description."""
    from torchao import quantization as ao

    if not isinstance(tensor, ao.Int8Tensor | ao.Float8Tensor | ao.IntxUnpackedToInt8Tensor):
        return []
    *rows, width = tensor.block_size
    if any(size != 1 for size in rows):
        blocks = [ao.PerTensor()] if list(tensor.block_size) == list(tensor.shape) else []
    else:
        row = ao.PerAxis(0) if isinstance(tensor, ao.IntxUnpackedToInt8Tensor) else ao.PerRow()
        blocks = [row, ao.PerGroup(width)] if width == tensor.shape[-1] else [ao.PerGroup(width)]

    if isinstance(tensor, ao.IntxUnpackedToInt8Tensor):
        mapping = ao.MappingType.ASYMMETRIC if tensor.zero_point.any() else ao.MappingType.SYMMETRIC
        kind = ao.Int8DynamicActivationIntxWeightConfig if tensor.activation_quantization else ao.IntxWeightOnlyConfig
        return [kind(tensor.target_dtype, block, mapping) for block in blocks]
    activations = tensor.act_quant_kwargs
    if isinstance(tensor, ao.Float8Tensor):
        # The default is by rows.
        given = [None if block == ao.PerRow() else block for block in blocks if activations is None]
        return [ao.Float8WeightOnlyConfig(tensor.qdata.dtype, granularity=block) for block in given]
    if activations is None:
        return [ao.Int8WeightOnlyConfig(granularity=block) for block in blocks]
    if activations.granularity not in blocks or getattr(tensor, "act_quant_scale", None) is not None:
        return []
    return [ao.Int8DynamicActivationInt8WeightConfig(activations.mapping_type, granularity=activations.granularity)]
