"""Process groups, and the layers that are spread over the ranks."""
