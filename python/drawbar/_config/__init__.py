"""The config: handing it to the C++ reader, and showing what that has made of it."""
