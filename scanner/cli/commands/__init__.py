"""One module for each command, with `DESCRIPTION`, `add_options` and `run_command`.

`run_command` receives the parsed options as keywords, named like the parameters of the command's
Python function, and returns the exit code. `--help` imports all of these modules, so they import
anything slow inside functions.
"""
