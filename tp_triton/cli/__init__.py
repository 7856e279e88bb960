"""The `tp-triton` command: a file for each of `check`, `tune` and `estimate`, and what they share, such as starting
local ranks (`ranks`).
"""
