"""Pure functions of sizes: what a layer does (`work`), what is known of the machine (`profiles`, `tables`), how long
that takes (`cost`, from `steps` and their `order`), and so how its tokens are split (`chunks`, by a `search` that times
a `batch` of schedules at once).
"""
