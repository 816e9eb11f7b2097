"""Reading a whole dataset or loader, and reporting on it."""
