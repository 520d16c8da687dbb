"""`explain`: the plans of a call, as a table and as a dict."""
