"""What a job needs of memory, and the settings with which it fits."""
