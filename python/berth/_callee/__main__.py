"""The command of every task that is a call: `fresh FOLDER [ranks]`, or `kept SETUP`."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    package = sys.modules["_berth_callee"] = types.ModuleType("_berth_callee")
    package.__path__ = [os.path.dirname(__file__)]
    importlib.import_module(f"_berth_callee.{sys.argv[1]}").main(*sys.argv[2:])
