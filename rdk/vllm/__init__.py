"""RDK's heads in vLLM. Only this folder imports vLLM."""
