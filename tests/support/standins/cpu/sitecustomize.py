"""Lets SGLang import without torchvision, which has no build for a CPU-only torch."""

import sys

from hollow import Finder, anything


def _is_vision(name):
    if name == "torchvision":
        # transformers must go on finding it absent. It asks importlib, and caches the answer.
        if sys._getframe(3).f_code.co_name == "find_spec":
            return False
        from transformers.utils import is_torchvision_available

        is_torchvision_available()
    return name.partition(".")[0] == "torchvision"


def _runs_vision_on_import(name):
    return name == "sglang.srt.multimodal.exact_gpu_image_preprocess"


sys.meta_path.append(Finder(_is_vision, lambda module: anything))
sys.meta_path.insert(0, Finder(_runs_vision_on_import, lambda module: anything))
