"""What vLLM's wheel cannot do on this machine. vLLM loads it as a plugin, in every process."""

from functools import cache


@cache
def register():
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        from vllm_standins import cpu

        cpu.register()
        registry._run_in_subprocess = lambda inspect: inspect()  # no CUDA to keep out of this one
