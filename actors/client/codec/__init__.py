"""Values to JSON and back, exactly: what would come back different is refused."""

from .converter import Codec
from .unknown import UnknownFields

__all__ = ["Codec", "UnknownFields"]
