"""Running a contracted function or model on inputs made from its contract."""
