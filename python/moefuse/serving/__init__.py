"""The entry points that vLLM and SGLang call.

Both run every installed plugin unless told otherwise, so each of these does nothing until it is asked for by name.
"""

import os


def register_vllm() -> None:
    if _named_in("VLLM_PLUGINS"):
        from moefuse.serving import _vllm

        _vllm.register()


def register_sglang() -> None:
    if _named_in("SGLANG_PLUGINS"):
        from moefuse.serving import _sglang

        _sglang.register()


def _named_in(variable: str) -> bool:
    return "moefuse" in map(str.strip, os.environ.get(variable, "").split(","))
