"""Hugging Face checkpoints into a sharded model (`load`, `files`), and out of it (`save`, `commit`). Only safetensors
files are read.
"""
