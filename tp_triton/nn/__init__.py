"""The modules, the rule for when their parts are fused (`fusion`), dense state in and out (`state`), and what makes
code that was written for dense parameters work on theirs (`guards`).
"""
