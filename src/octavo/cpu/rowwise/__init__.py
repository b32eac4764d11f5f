"""Reading and writing callers' arrays a row at a time, and the ops that take each row alone."""
