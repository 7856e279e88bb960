"""The modules, the rule for when their parts are fused (`fusion`), dense state in and out (`state`), and the dense
layers that they are judged against (`reference`).
"""
