"""Times keysift on cases that nobody chose, beside the best plain way to do each job.

A family is a module of this package with a tuple `OPERATIONS`. An operation is a function that takes a `Draw`, asks it
for sizes and options, and returns a `Job`.
"""

FAMILIES = ("hashing", "merging", "packing", "queueing", "selection", "sampling")
