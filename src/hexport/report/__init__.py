"""What runs where and why, and what it costs: as data, as text and as a page."""
