"""Boxes, pictures, metrics, files and the dashboard: what the model and the data share."""
