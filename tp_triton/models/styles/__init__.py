"""What each style of a plan does to a module. These functions check, and add to a `Surgery`; they change nothing.
`apply` has the entry point.
"""
