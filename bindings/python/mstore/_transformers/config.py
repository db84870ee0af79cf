"""A version's configuration, and the class that it leads to."""

import copy
from typing import Any

import torch
import transformers

from mstore._errors import ArgumentError, NotFoundError, UnsupportedError
from mstore._transformers.memory_files import MemoryFile
from mstore._transformers.stored import CONFIG, GENERATION_CONFIG, LOCAL, Folder

#: The model's own options, which a configuration would take for changes to itself.
_FOR_LOADING = ("quantization_config", "generation_config", "device_map", "output_loading_info")


def read_config(folder: Folder, cls: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives the options that it did not take, too."""
    if (given := options.get("config")) is not None:
        if not isinstance(given, transformers.PreTrainedConfig):
            raise ArgumentError(f"'config' must be a configuration, as AutoConfig gives, not a {type(given).__name__}")
        config = copy.deepcopy(given)
        if not config.architectures and CONFIG in folder:
            config.architectures = folder.fields(CONFIG).get("architectures")
        return config, {key: value for key, value in options.items() if key != "config"}
    _check(folder, cls)
    reader = getattr(cls, "config_class", None) or transformers.AutoConfig
    changes = {key: value for key, value in options.items() if key not in (*_FOR_LOADING, "config")}
    path = MemoryFile(CONFIG, folder[CONFIG])
    config, unused = reader.from_pretrained(path, return_unused_kwargs=True, **LOCAL, **changes)
    config.name_or_path = folder.label
    return config, {key: value for key, value in options.items() if key in unused or key in _FOR_LOADING}


def _check(folder: Folder, cls: Any) -> None:
    label = folder.label
    if CONFIG not in folder:
        inner = [name.removesuffix(f"/{CONFIG}") for name in folder if name.endswith(f"/{CONFIG}")]
        advice = "import the model's whole folder, use save_pretrained, or pass config"
        if inner:
            advice = f"pass subfolder, as one of {inner}"
        raise NotFoundError(f"{label!r} has no {folder.prefix}{CONFIG}; {advice}")
    fields = folder.fields(CONFIG)
    kind = str(fields.get("model_type"))
    if getattr(cls, "config_class", None) is not None or kind in transformers.CONFIG_MAPPING:
        return
    if "model_type" not in fields:
        library = "timm" if "pretrained_cfg" in fields else "diffusers" if "_diffusers_version" in fields else None
        raise UnsupportedError(
            f"{label!r} is a model of {library or 'another library'}, since its {CONFIG} has no model_type; "
            "build the module with that library, and load it with mstore.torch.attach"
        )
    upgrade = "" if "auto_map" in fields else "upgrade transformers, or "
    raise UnsupportedError(
        f"transformers {transformers.__version__} has no model type {kind!r}, and mstore never runs the code of "
        f"{label!r}; {upgrade}import the class yourself and pass it as cls"
    )


def model_class(cls: Any, config: Any, label: str) -> tuple[Any, Any]:
    """The concrete class for a model class, an Auto class or None, and the part of the configuration that it takes."""
    cls = cls or _named_class(config, label)
    if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel):
        return cls, config
    if not hasattr(cls, "from_config"):
        raise ArgumentError(f"'cls' must be a model class or an Auto class of transformers, not {cls!r}")
    mapping = getattr(cls, "_model_mapping", {})
    found = mapping.get(type(config), None)
    if isinstance(found, type) and getattr(found, "config_class", None) is type(config):
        return found, config
    # Several classes fit, or one takes a part of the configuration. The Auto class tells only by building one.
    with torch.device("meta"):
        skeleton = cls.from_config(config, trust_remote_code=False)
    return type(skeleton), skeleton.config


def _named_class(config: Any, label: str) -> Any:
    if not config.architectures:
        return transformers.AutoModel
    found = getattr(transformers, str(config.architectures[0]), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UnsupportedError(
            f"{label!r} is a {config.architectures[0]!r}, which transformers lacks; pass a model or Auto class as cls"
        )
    return found


def generation_config(folder: Folder, options: dict[str, Any]) -> Any:
    """Options such as `eos_token_id` change it too, as they do when transformers reads it."""
    if GENERATION_CONFIG in folder:
        settings = transformers.GenerationConfig.from_dict(folder.fields(GENERATION_CONFIG))
    elif CONFIG in folder:
        # Older models keep these settings among the others.
        settings = transformers.GenerationConfig.from_model_config(folder.fields(CONFIG))
    else:
        return None
    if changes := {key: value for key, value in options.items() if key in vars(settings)}:
        settings.update(**changes)
    return settings
