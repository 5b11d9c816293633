"""`kvpool replay` and `kvpool simulate`: one driver plays a workload on live daemons, or on their classes alone."""
