"""`from_pretrained` and `parallelize`: plans, the families' own plans, and the changes that a plan makes to a model.
`runtime` has what is added to the model, `io` loads and saves it, and `trainers` fits stock trainers to it.
"""
