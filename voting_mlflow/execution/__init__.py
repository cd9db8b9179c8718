"""Execution of fit tasks in local worker processes or on a Dask cluster."""
