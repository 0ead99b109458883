"""Values that the storage tests share."""

SPECIAL_NAME = "Zoë's [v2] *?#%41+&= a::b"  # has the characters that globs and URLs interpret
ACCESS_KEY = "SOMEONES-KEY"
SECRET = "hunter2hunter2"
