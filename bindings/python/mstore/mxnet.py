"""MXNet's checkpoints and Gluon's blocks. Only `load_parameters` imports MXNet."""

from mstore._mxnet.checkpoint import ExportedPaths, export, load_parameters, parameters, save_parameters
from mstore._publishing import publish as _publish

__all__ = ["ExportedPaths", "export", "load_parameters", "parameters", "save_parameters"]

_publish(globals())
