"""The stand-in for DeepSpeed: its names for Drawbar's own classes and functions, and its launcher."""
