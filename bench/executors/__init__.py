"""The source of `bench/python`."""
