"""Hugging Face checkpoints into a sharded model (`config`, `files`, `adapter`, `load`), and out of it (`save`,
`shards`, `commit`). `together` makes a failure on one rank raise on all. Only safetensors files are read.
"""
