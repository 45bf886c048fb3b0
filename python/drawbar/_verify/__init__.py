"""`drawbar verify`: holds a job's first steps to plain PyTorch in one process."""
