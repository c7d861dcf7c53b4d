"""`runtime=ray`: the same workers, as Ray actors."""
