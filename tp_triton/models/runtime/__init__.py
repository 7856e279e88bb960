"""What `parallelize` leaves in a model: replacement layers, and mixins for the modules that it keeps, and for the model
as a whole.
"""
