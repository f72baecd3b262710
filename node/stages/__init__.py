"""An exam's path, in order: ingest, priors, processing, followup, reporting, delivery.

No stage imports another. They communicate through the rows that `node.records` manages, and `node.runtime.workflows`
calls them.
"""
