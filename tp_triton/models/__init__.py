"""`parallelize`: plans, the families' own plans, and the changes that a plan makes to a model. `runtime` has what is
added to the model, and `io` loads and saves it.
"""
