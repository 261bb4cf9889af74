"""The public estimators and their options."""
