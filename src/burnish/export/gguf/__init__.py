"""GGUF files for llama.cpp, and Modelfiles for Ollama. This needs the extra `gguf`."""
