"""The side on which calls run, and the formats that it shares with the executor.

Importing `berth` would double the cost of a fresh process. So this folder is loaded there as a package of its
own, and imports nothing from outside itself.
"""
