"""Content and style metrics for stylized images."""
