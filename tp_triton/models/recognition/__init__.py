"""Sharding a Hugging Face model that is not of a listed family. `attention`, `mlp` and `layer` recognise its parts by
their structure, and `parts` collects them. `trial` keeps those with which a `small` copy passes its `checks`.
"""
