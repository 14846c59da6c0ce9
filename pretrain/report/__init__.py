"""Turns results into tables, plots and pages. It loads without torch."""
