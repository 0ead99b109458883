"""`score`, `cluster` and `review`, which add to a finished run without reading an image."""
