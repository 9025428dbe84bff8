"""The SGLang plugin, entered through `plugin`: the only folder that imports sglang."""
