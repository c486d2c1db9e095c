"""Shipped data: measured tables in `tables/`, shape lists in `suites/`."""
