"""Models on Spark, with one copy of the weights on each host."""

from mstore._publishing import publish as _publish
from mstore._spark.broadcast import ModelBroadcast

__all__ = ["ModelBroadcast"]

_publish(globals())
