"""Pure functions of sizes: what a layer does (`work`), what is known of the machine (`profiles`, `tables`), how long
that takes (`cost`), and so how its tokens are cut (`chunks`).
"""
