"""report.html and comparison.html: what the detections got right, and why not more."""
