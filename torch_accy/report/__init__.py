"""`explain`: the plans of a call, as a table, a dict and a page."""
