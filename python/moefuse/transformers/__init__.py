"""moefuse inside Hugging Face transformers. Importing this module registers experts_implementation="moefuse"."""

from moefuse.transformers._adapter import PackedExperts, prepare
from moefuse.transformers._pretrained import from_pretrained

__all__ = ["PackedExperts", "from_pretrained", "prepare"]
