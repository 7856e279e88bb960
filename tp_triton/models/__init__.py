"""`from_pretrained`, `parallelize` and `verify`: plans, and the changes that a plan makes to a model.

`recognition` finds a Hugging Face model's plan and tries it, `verification` compares two models, and `styles` carries a
plan out. `runtime` has what is added to the model, `io` loads and saves it, and `trainers` fits stock trainers to it.
"""
