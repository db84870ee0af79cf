"""Whether a model is still what its class and configuration build, which is all that a load can make."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch

from mstore._errors import ArgumentError, UnsupportedError
from mstore._torch.attach import is_wrapper, some

_CHECKPOINTED = "_checkpoint_wrapped_module"
#: The attribute under which each wrapper holds its module: torch.compile, activation checkpointing, and PEFT's.
_WRAPPED = ("_orig_mod", _CHECKPOINTED, "base_layer", "original_module", "token_adapter")
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
#: The plain attributes that outputs depend on. Others are for training, or are changed by running.
_SETTING = re.compile(
    r"(.*_)?(eps|epsilon|scale|scaling|scaling_factor|multiplier|softcapping|sliding_window|top_k)"
    r"|stride|padding|padding_mode|dilation|groups|num_groups|kernel_size|is_causal"
)


def unwrapped(module: Any) -> Any:
    """Without what compiles or distributes it."""
    while isinstance(module, torch.nn.Module):
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            break
    return module


def _inner(module: Any) -> str | None:
    name = next((name for name in _WRAPPED if module._modules.get(name) is not None), None)
    return name if type(module).__module__.startswith(("torch.", "peft.")) else None


def _is_adapters_own(module: Any) -> bool:
    return type(module).__module__.startswith("peft.") and _inner(module) is None


def plain_modules(module: Any, path: str = "") -> dict[str, Any]:
    """By the names that they would have with no wrapper. An adapter's own modules are left out."""
    while (inner := _inner(module)) is not None:
        module = module._modules[inner]
    found = {path: module}
    for name, child in module._modules.items():
        if child is not None and not _is_adapters_own(child):
            found |= plain_modules(child, f"{path}.{name}" if path else name)
    return found


def plain_state(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict under those names, without an adapter's tensors."""
    if not any(map(_inner, model.modules())):
        return dict(tensors)
    return {plain: tensor for name, tensor in tensors.items() if (plain := _plain_name(model, name)) is not None}


def _plain_name(module: Any, name: str) -> str | None:
    kept = []
    for part in name.split("."):
        # This one takes its own name out of a state dict.
        if module is not None and _inner(module) == _CHECKPOINTED != part:
            module = module._modules[_CHECKPOINTED]
        inner = None if module is None else _inner(module)
        module = None if module is None else module._modules.get(part)
        if inner not in (None, part) or _is_adapters_own(module):
            return None
        if inner is None:
            kept.append(part)
    return ".".join(kept)


def skeleton_of(model: Any, config: Any) -> Any:
    """None for a class that needs more than a configuration."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=()):
            skeleton = type(model)(copy.deepcopy(config))
            # Early releases of transformers 5 tie nothing on the meta device.
            if getattr(skeleton, "all_tied_weights_keys", None):
                skeleton.tie_weights(recompute_mapping=False)
            return skeleton
    except (TypeError, NotImplementedError, RuntimeError):
        return None


def check_structure(model: Any, skeleton: Any, tensors: Mapping[str, Any]) -> None:
    """`tensors` is the model's plain state dict."""
    modules, built = plain_modules(model), dict(skeleton.named_modules(remove_duplicate=False))
    expected = skeleton.state_dict()
    changed = {path for path, module in modules.items() if path in built and _kind(module) != _kind(built[path])}
    problems = []
    if lacking := [name for name in expected if name not in tensors and not _is_left_out(name, modules)]:
        problems.append(f"it lacks {some(lacking, 3)}")
    if added := [name for name in tensors if name not in expected and _takes_part(name, built, changed)]:
        problems.append(f"it has gained {some(added, 3)}")
    for name, tensor in expected.items():
        if name in tensors and isinstance(tensor, torch.Tensor) and tensors[name].shape != tensor.shape:
            problems.append(f"{name!r} is {list(tensors[name].shape)}, not {list(tensor.shape)}")
    for path in sorted(changed):
        if _computes_otherwise(modules[path], built[path]):
            problems.append(f"{path!r} is a {_kind(modules[path])}, not a {_kind(built[path])}")
    for path, module in modules.items():
        if path in built and path not in changed:
            problems += _other_settings(path, module, built[path])
    if problems:
        raise ArgumentError(
            f"this {type(model).__name__} would not load back, since it is not as its configuration builds it: "
            f"{'; '.join(problems[:4])}. Undo the change or put it in the configuration; or else save "
            "mstore.torch.state(model), and attach that to a model that you build in the same way"
        )


def check_plain_tensors(tensors: Mapping[str, Any]) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and tensor.is_meta:
            raise UnsupportedError(f"{name!r} is on the meta device, and has no values; load it without offloading")
        if isinstance(tensor, torch.Tensor) and is_wrapper(tensor):
            library = type(tensor).__module__.partition(".")[0]
            advice = "gather the whole tensors into a model that is not sharded, and save that"
            if library != "torch":
                advice = "quantise it by from_pretrained(quantization_config=...), so that its configuration says how"
            raise ArgumentError(f"{name!r} is a {type(tensor).__name__}, a tensor subclass of {library}; {advice}")


def _kind(module: Any) -> str:
    """By name, since torch makes a new class for each module that it parametrises."""
    return type(module).__name__


def _is_left_out(name: str, modules: Mapping[str, Any]) -> bool:
    """Whether it belongs to an optional part that is None, as the pooler of an encoder may be."""
    parts = name.split(".")
    for i, part in enumerate(parts[:-1]):
        if ".".join(parts[: i + 1]) not in modules:
            return getattr(modules[".".join(parts[:i])], part, False) is None
    return False


def _takes_part(name: str, built: Mapping[str, Any], changed: set[str]) -> bool:
    """False for what was only hung on a module, whose code knows nothing of it."""
    path, _, attribute = name.rpartition(".")
    while path not in built:
        path, _, attribute = path.rpartition(".")
    # A layer that was built with no bias has None for it.
    return path in changed or isinstance(built[path], _CONTAINERS) or attribute in built[path]._parameters


def _other_settings(path: str, module: Any, built: Any) -> list[str]:
    """They differ if either the module or the configuration has been edited since the model was built."""
    own, plain = vars(module), int | float | str | tuple | None
    return [
        f"{f'{path}.{name}'.lstrip('.')!r} is {own[name]!r}, not {value!r}"
        for name, value in vars(built).items()
        if name in own and isinstance(value, plain) and isinstance(own[name], plain) and _SETTING.fullmatch(name)
        if own[name] != value
    ]


def _computes_otherwise(module: Any, built: Any) -> bool:
    """Tries one layer, since another class may well be a faster form of the same. False if it cannot tell."""
    weights = dict(module.named_parameters())
    # Running one that has buffers might change them.
    has_buffers = any(True for each in (module, built) for _ in each.buffers())
    is_random = any("Drop" in _kind(each) for each in (*module.modules(), *built.modules()))
    if has_buffers or is_random or not set(weights) == set(dict(built.named_parameters())) <= {"weight", "bias"}:
        return False
    like = weights.get("weight", torch.empty(16, device="cpu"))
    if is_wrapper(like) or not like.is_floating_point() or like.dim() not in (1, 2):
        return False
    sample = torch.linspace(-3, 5, like.shape[-1], device=like.device).to(like.dtype).view(1, 1, -1)
    try:
        with torch.no_grad():
            ours = module.forward(sample.clone()).float()
            theirs = torch.func.functional_call(built, weights, sample).float()
            return bool((ours - theirs).norm() > max(2e-3, 4 * torch.finfo(like.dtype).eps) * theirs.norm())
    except Exception:  # It takes other inputs.
        return False
